// Runs a launch on host memory: one program at a time, and in it one warp at a time up to its next barrier.
// Warps therefore run as far apart as they may, which shows a missing barrier.
#include <string>

#include "arithmetic.h"
#include "tensor_cores.h"
#include "transfers.h"

constexpr int ENDED = 1 << 30;

// As machine.py fills it.
struct Launch {
  const Instruction *instructions;
  const int *operands;
  const Bits *initial;  // each register's first value. The first seven are the thread's and the program's numbers
  const Bits *ranges;
  int registers, range_count, grid[3], threads, shared_bytes, arch;
  int reversed;  // whether programs and warps run from last to first
  int latest;    // the instruction that ran last
};

// Runs the warp to its next barrier, and returns false if it ended instead. Of diverged lanes, the earliest go first.
static bool run_to_barrier(Launch &launch, Warp &warp, Memory &memory) {
  TensorCore core(launch.arch);
  for (;;) {
    int now = *std::min_element(warp.next, warp.next + LANES);
    if (now == ENDED) return false;
    const Instruction &i = launch.instructions[launch.latest = now];
    uint32_t mask = 0;
    for (int lane = 0; lane < LANES; lane++) {
      if (warp.next[lane] != now) continue;
      warp.next[lane]++;
      if (i.predicate < 0 || int(warp.registers[i.predicate * LANES + lane] & 1) != i.negated) mask |= 1u << lane;
    }
    if (!mask) continue;
    if (i.operation >= OP_ldmatrix && mask != ~0u) throw std::runtime_error("only some of a warp's lanes came");
    Issue issue{i, launch.operands + i.first_operand, warp, mask};
    switch (i.operation) {
      case OP_ld: load(issue, memory); break;
      case OP_st: store(issue, memory); break;
      case OP_atom: add_atomically(issue, memory); break;
      case OP_cp: start_copy(issue, memory); break;
      case OP_commit: warp.copy_group++; break;
      case OP_wait: wait_for_copies(issue, memory); break;
      case OP_ldmatrix: move_matrices(issue, memory, true); break;
      case OP_stmatrix: move_matrices(issue, memory, false); break;
      case OP_shfl: shuffle(issue); break;
      case OP_redux: reduce(issue); break;
      case OP_mma: multiply_in_warp(issue, core); break;
      case OP_wgmma: multiply_in_warp_group(issue, core, memory); break;
      case OP_bra: issue.for_each_lane([&](int lane) { warp.next[lane] = i.variant; }); break;
      case OP_ret: issue.for_each_lane([&](int lane) { warp.next[lane] = ENDED; }); break;
      case OP_bar: return true;
      case OP_nop: break;
      default: compute(issue);
    }
  }
}

static void run_program(Launch &launch, int number, std::vector<Warp> &warps, Memory &memory) {
  const int *grid = launch.grid;
  int special[] = {number % grid[0], number / grid[0] % grid[1], number / grid[0] / grid[1], grid[0], grid[1], grid[2]};
  memory.shared.assign(SHARED_BASE + launch.shared_bytes, 0xFF);
  for (Warp &warp : warps) {
    warp.copy_group = 0;
    warp.copies.clear();
    for (int lane = 0; lane < LANES; lane++) {
      warp.next[lane] = 0;
      warp.registers[lane] = warp.number * LANES + lane;
      for (int i = 0; i < 6; i++) warp.registers[(1 + i) * LANES + lane] = special[i];
    }
  }
  for (size_t waiting = warps.size(); waiting;) {
    waiting = 0;
    for (Warp &warp : warps) waiting += run_to_barrier(launch, warp, memory);
    if (waiting && waiting < warps.size()) throw std::runtime_error("some warps ended while others wait at a barrier");
  }
}

#define AS_NAME(name) #name " "
extern "C" const char *operation_names() { return OPERATIONS(AS_NAME); }

// Returns what went wrong, or null.
extern "C" const char *run(Launch *launch) {
  static std::string fault;
  Memory memory{{}, launch->ranges, launch->range_count};
  std::vector<Warp> warps(launch->threads / LANES);
  for (size_t i = 0; i < warps.size(); i++) {
    warps[i].number = launch->reversed ? warps.size() - 1 - i : i;
    for (int r = 0; r < launch->registers; r++)
      warps[i].registers.insert(warps[i].registers.end(), LANES, launch->initial[r]);
  }
  int programs = launch->grid[0] * launch->grid[1] * launch->grid[2];
  try {
    for (int i = 0; i < programs; i++) run_program(*launch, launch->reversed ? programs - 1 - i : i, warps, memory);
  } catch (const std::runtime_error &error) {
    fault = error.what();
    return fault.c_str();
  }
  return nullptr;
}
