// An instruction as ptx.py encodes it, a warp, and the memory that a program may touch.
#pragma once

#include <cstdio>
#include <stdexcept>
#include <vector>

#include "numbers.h"

constexpr int LANES = 32;
constexpr unsigned SHARED_BASE = 1024;  // the driver keeps the bytes before it

// Those from ldmatrix to bar need the whole warp.
#define OPERATIONS(X)                                                                                                 \
  X(mov) X(pack) X(unpack) X(add) X(sub) X(mul) X(mad) X(mulwide) X(madwide) X(mulhi) X(div) X(rem) X(min) X(max)     \
  X(abs) X(neg) X(fma) X(ex2) X(lg2) X(rcp) X(and_) X(or_) X(xor_) X(not_) X(popc) X(shl) X(shr) X(shf) X(bfe) X(bfi) \
  X(prmt) X(lop3) X(selp) X(setp) X(cvt) X(cvt2) X(ld) X(st) X(atom) X(cp) X(commit) X(wait) X(bra) X(ret) X(nop)     \
  X(ldmatrix) X(stmatrix) X(shfl) X(redux) X(mma) X(wgmma) X(bar)
#define AS_ENUM(name) OP_##name,
enum Operation { OPERATIONS(AS_ENUM) };

enum Flag {
  FLUSHES = 1, KEEPS_NAN = 2, APPROXIMATE = 4, SHARED = 8, TRANSPOSED = 16, CLAMPS = 32, A_IN_REGISTERS = 64
};

struct Instruction {
  int operation;
  int kind, bits, halves;  // of the result. With two halves, it is a pair of 16-bit numbers
  int source_kind, source_bits;
  int variant;  // a comparison, a branch's target, a product's width, or a mode
  int flags;
  int predicate, negated;  // the predicate's register, or -1
  int operands, first_operand;
};

struct PendingCopy {
  unsigned target, size;
  int group;
  uint8_t bytes[16];
};

struct Warp {
  int number;
  std::vector<Bits> registers;  // [register, lane]
  int next[LANES];              // each lane's next instruction
  int copy_group;
  std::vector<PendingCopy> copies;
};

// One instruction in one warp.
struct Issue {
  const Instruction &instruction;
  const int *operand_registers;
  Warp &warp;
  uint32_t mask;

  Bits &at(int operand, int lane) const { return warp.registers[operand_registers[operand] * LANES + lane]; }
  bool has(Flag flag) const { return instruction.flags & flag; }

  template <class Body>
  void for_each_lane(Body body) const {
    for (int lane = 0; lane < LANES; lane++)
      if (mask >> lane & 1) body(lane);
  }
};

struct Memory {
  std::vector<uint8_t> shared;
  const Bits *ranges;  // the start and the end of each tensor that the kernel was given
  int range_count;

  uint8_t *checked(bool is_shared, Bits address, int size) {
    bool within = false;
    if (is_shared) {
      address = uint32_t(address);
      within = address >= SHARED_BASE && address + size <= shared.size();
    }
    for (int i = 0; i < range_count && !is_shared && !within; i++)
      within = address >= ranges[2 * i] && address + size <= ranges[2 * i + 1];
    if (within && address % size == 0) return is_shared ? &shared[address] : reinterpret_cast<uint8_t *>(address);
    char text[100];
    std::snprintf(text, sizeof text, "%s access to %d bytes of %s memory at %#lx",
                  within ? "misaligned" : "out-of-bounds", size, is_shared ? "shared" : "global", address);
    throw std::runtime_error(text);
  }
};
