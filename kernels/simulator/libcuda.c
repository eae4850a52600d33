// A stand-in for NVIDIA's driver. It loads nothing, and hands each launch that a real one would accept to a callback.
#include <stdlib.h>
#include <string.h>

#include "cuda.h"

enum { DEFAULT_SHARED = 48 * 1024, RESERVED_SHARED = 1024, MAX_THREADS = 1024, MAX_GRID_YZ = 65535 };

typedef struct {
  int shared_limit;
} Function;

typedef int (*Callback)(void *function, const unsigned *grid, unsigned threads, unsigned shared, void **parameters);

static struct {
  int processors, shared_bytes, arch;
  Callback on_launch;
} card;

void set_card(int processors, int shared_bytes, int arch, Callback on_launch) {
  card.processors = processors;
  card.shared_bytes = shared_bytes;
  card.arch = arch;
  card.on_launch = on_launch;
}

#define SUCCEEDS(name, ...) \
  CUresult name(__VA_ARGS__) { return CUDA_SUCCESS; }
#define ANSWERS(value, name, ...) \
  CUresult name(__VA_ARGS__) {    \
    *out = value;                 \
    return CUDA_SUCCESS;          \
  }

SUCCEEDS(cuInit, unsigned flags)
SUCCEEDS(cuCtxSetCurrent, CUcontext context)
SUCCEEDS(cuCtxSetLimit, CUlimit limit, size_t value)
SUCCEEDS(cuModuleLoadData, CUmodule *module, const void *image)
SUCCEEDS(cuModuleUnload, CUmodule module)
SUCCEEDS(cuFuncSetCacheConfig, CUfunction function, CUfunc_cache config)
ANSWERS((CUcontext)1, cuCtxGetCurrent, CUcontext *out)
ANSWERS((CUcontext)1, cuDevicePrimaryCtxRetain, CUcontext *out, CUdevice device)
ANSWERS(0, cuCtxGetDevice, CUdevice *out)
ANSWERS(0, cuCtxGetLimit, size_t *out, CUlimit limit)
ANSWERS(ordinal, cuDeviceGet, CUdevice *out, int ordinal)
ANSWERS(1, cuDeviceGetCount, int *out)
ANSWERS(13000, cuDriverGetVersion, int *out)
ANSWERS("the simulator refused the call", cuGetErrorString, CUresult error, const char **out)
ANSWERS(CU_STREAM_CAPTURE_STATUS_NONE, cuStreamIsCapturing, CUstream stream, CUstreamCaptureStatus *out)
ANSWERS(attribute == CU_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK ? MAX_THREADS : 0, cuFuncGetAttribute, int *out,
        CUfunction_attribute attribute, CUfunction function)

static int device_attribute(CUdevice_attribute attribute) {
  switch (attribute) {
    case CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN: return card.shared_bytes - RESERVED_SHARED;
    case CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_MULTIPROCESSOR: return card.shared_bytes;
    case CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT: return card.processors;
    case CU_DEVICE_ATTRIBUTE_WARP_SIZE: return 32;
    case CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR: return card.arch / 10;
    case CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR: return card.arch % 10;
    case CU_DEVICE_ATTRIBUTE_MAX_REGISTERS_PER_BLOCK: return 65536;
    default: return 0;
  }
}

ANSWERS(device_attribute(attribute), cuDeviceGetAttribute, int *out, CUdevice_attribute attribute, CUdevice device)

// Host memory is the device's memory.
CUresult cuPointerGetAttribute(void *out, CUpointer_attribute attribute, CUdeviceptr pointer) {
  memcpy(out, &pointer, sizeof pointer);
  return CUDA_SUCCESS;
}

CUresult cuModuleGetFunction(CUfunction *out, CUmodule module, const char *name) {
  Function *function = malloc(sizeof(Function));
  function->shared_limit = DEFAULT_SHARED;
  *out = (CUfunction)function;
  return CUDA_SUCCESS;
}

CUresult cuFuncSetAttribute(CUfunction function, CUfunction_attribute attribute, int value) {
  if (attribute == CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES) {
    if (value > card.shared_bytes - RESERVED_SHARED) return CUDA_ERROR_INVALID_VALUE;
    ((Function *)function)->shared_limit = value;
  }
  return attribute > 15 ? CUDA_ERROR_INVALID_VALUE : CUDA_SUCCESS;  // Triton 3.9 probes for one that these cards lack
}

CUresult cuLaunchKernelEx(const CUlaunchConfig *config, CUfunction function, void **parameters, void **extra) {
  unsigned grid[] = {config->gridDimX, config->gridDimY, config->gridDimZ};
  if (grid[0] > 0x7FFFFFFF || grid[1] > MAX_GRID_YZ || grid[2] > MAX_GRID_YZ || config->blockDimX > MAX_THREADS ||
      config->sharedMemBytes > (unsigned)((Function *)function)->shared_limit)
    return CUDA_ERROR_INVALID_VALUE;
  return card.on_launch(function, grid, config->blockDimX, config->sharedMemBytes, parameters);
}
