// The instructions that move data between memory and registers, or between lanes. An address is two operands.
#pragma once

#include "state.h"

inline uint8_t *address_in(const Issue &issue, Memory &memory, bool shared, int operand, int lane, int size) {
  return memory.checked(shared, issue.at(operand, lane) + issue.at(operand + 1, lane), size);
}

inline void load(const Issue &issue, Memory &memory) {
  const Instruction &i = issue.instruction;
  int count = i.operands - 2, size = i.bits / 8;
  issue.for_each_lane([&](int lane) {
    uint8_t *source = address_in(issue, memory, issue.has(SHARED), count, lane, count * size);
    for (int element = 0; element < count; element++) {
      Bits x = 0;
      std::memcpy(&x, source + element * size, size);
      issue.at(element, lane) = read_integer(x, i.kind, i.bits);
    }
  });
}

inline void store(const Issue &issue, Memory &memory) {
  int count = issue.instruction.operands - 2, size = issue.instruction.bits / 8;
  issue.for_each_lane([&](int lane) {
    uint8_t *target = address_in(issue, memory, issue.has(SHARED), 0, lane, count * size);
    for (int element = 0; element < count; element++)
      std::memcpy(target + element * size, &issue.at(2 + element, lane), size);
  });
}

inline void add_atomically(const Issue &issue, Memory &memory) {
  issue.for_each_lane([&](int lane) {
    auto *counter = reinterpret_cast<uint32_t *>(address_in(issue, memory, false, 1, lane, 4));
    uint32_t before = *counter;
    *counter += issue.at(3, lane);
    issue.at(0, lane) = before;
  });
}

// The bytes land as late as they may, and until then their target reads as NaN.
inline void start_copy(const Issue &issue, Memory &memory) {
  issue.for_each_lane([&](int lane) {
    unsigned target = issue.at(0, lane) + issue.at(1, lane), size = issue.at(4, lane);
    unsigned read = issue.instruction.operands > 5 ? issue.at(5, lane) : size;
    PendingCopy copy{target, size, issue.warp.copy_group, {}};
    if (read) std::memcpy(copy.bytes, address_in(issue, memory, false, 2, lane, size), read);
    std::memset(memory.checked(true, target, size), 0xFF, size);
    issue.warp.copies.push_back(copy);
  });
}

inline void wait_for_copies(const Issue &issue, Memory &memory) {
  auto &copies = issue.warp.copies;
  int first_pending_group = issue.warp.copy_group - int(issue.at(0, 0));
  auto copy = copies.begin();
  for (; copy != copies.end() && copy->group < first_pending_group; copy++)
    std::memcpy(&memory.shared[copy->target], copy->bytes, copy->size);
  copies.erase(copies.begin(), copy);
}

// Each register is an 8 x 8 matrix of 16-bit numbers, and eight lanes give the addresses of its rows.
inline void move_matrices(const Issue &issue, Memory &memory, bool loads) {
  int count = issue.instruction.operands - 2;
  uint16_t *rows[LANES];
  for (int lane = 0; lane < 8 * count; lane++)
    rows[lane] = reinterpret_cast<uint16_t *>(address_in(issue, memory, true, loads ? count : 0, lane, 16));
  for (int matrix = 0; matrix < count; matrix++)
    issue.for_each_lane([&](int lane) {
      auto element = [&](int half) -> uint16_t & {
        int row = lane / 4, column = lane % 4 * 2 + half;
        return issue.has(TRANSPOSED) ? rows[8 * matrix + column][row] : rows[8 * matrix + row][column];
      };
      if (loads) {
        issue.at(matrix, lane) = element(0) | Bits(element(1)) << 16;
      } else {
        element(0) = issue.at(2 + matrix, lane);
        element(1) = issue.at(2 + matrix, lane) >> 16;
      }
    });
}

enum Shuffle { INDEXED, BUTTERFLY, UP };

inline void shuffle(const Issue &issue) {
  Bits moved[LANES];
  issue.for_each_lane([&](int lane) {
    int given = issue.at(2, lane) & 31, mode = issue.instruction.variant;
    int source = mode == INDEXED ? given : mode == BUTTERFLY ? lane ^ given : lane >= given ? lane - given : lane;
    moved[lane] = issue.at(1, source);
  });
  issue.for_each_lane([&](int lane) { issue.at(0, lane) = moved[lane]; });
}

enum Reduction { SUM, LEAST, GREATEST };

inline void reduce(const Issue &issue) {
  const Instruction &i = issue.instruction;
  int64_t result = read_integer(issue.at(1, 0), i.kind, 32);
  for (int lane = 1; lane < LANES; lane++) {
    int64_t x = read_integer(issue.at(1, lane), i.kind, 32);
    result = i.variant == SUM ? result + x : i.variant == LEAST ? std::min(result, x) : std::max(result, x);
  }
  issue.for_each_lane([&](int lane) { issue.at(0, lane) = low_bits(result, 32); });
}
