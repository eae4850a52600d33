// Matrix products. Like NVIDIA's, they align a block of terms to the largest and cut off what lies below, unrounded.
#pragma once

#include "state.h"

struct TensorCore {
  int kept_bits, block;  // below the largest term's leading bit; terms that are aligned together

  explicit TensorCore(int arch) : kept_bits(arch >= 90 ? 25 : 24), block(arch >= 90 ? 16 : 8) {}
};

inline int exponent_of(double x, int least) {
  return x == 0 ? -400 : std::max(least, int(bit_cast<Bits>(x) >> 52 & 2047) - 1023);
}

// A row of the first operand, or a column of the second.
struct Line {
  double numbers[16];
  int exponents[16];

  void set(int index, Bits bits, int kind) {
    numbers[index] = read_float(bits, kind);
    exponents[index] = exponent_of(numbers[index], kind == FP16 ? -14 : -126);
  }

  // What one register of a fragment holds. `piece` counts along the line.
  void set_from_register(int lane, int piece, Bits bits, int kind) {
    if (kind == TF32) return set(lane % 4 + 4 * piece, bits, kind);
    set(lane % 4 * 2 + 8 * piece, bits, kind);
    set(lane % 4 * 2 + 8 * piece + 1, bits >> 16, kind);
  }
};

inline Bits dot(const TensorCore &core, const Line &a, const Line &b, int kind, float sum) {
  int length = kind == TF32 ? 8 : 16, block = kind == TF32 ? core.block / 2 : core.block;
  for (int start = 0; start < length; start += block) {
    int largest = std::max(-300, exponent_of(sum, -126));
    for (int k = start; k < start + block; k++) largest = std::max(largest, a.exponents[k] + b.exponents[k]);
    double scale = bit_cast<double>(Bits(1023 + core.kept_bits - std::min(largest, 300)) << 52);
    double total = std::trunc(sum * scale);
    for (int k = start; k < start + block; k++) total += std::trunc(a.numbers[k] * b.numbers[k] * scale);
    total /= scale;
    sum = std::isnan(total) ? total : bit_cast<double>(bit_cast<Bits>(total) & ~((Bits(1) << 29) - 1));
  }
  return write_float(sum, FP32);
}

inline void rows_from_registers(Line *rows, const Issue &issue, int first_operand) {
  int kind = issue.instruction.kind;
  for (int lane = 0; lane < LANES; lane++)
    for (int i = 0; i < 4; i++)
      rows[lane / 4 + i % 2 * 8].set_from_register(lane, i / 2, issue.at(first_operand + i, lane), kind);
}

// Line number `index` of the swizzled matrix in shared memory that `descriptor` describes.
inline void line_from_shared(Line &line, Memory &memory, Bits descriptor, int index, bool transposed, int kind) {
  int size = kind == TF32 ? 4 : 2, swizzle = descriptor >> 62, width = swizzle ? 256 >> swizzle : 16;
  auto field = [&](int bit) { return (descriptor >> bit & 0x3FFF) << 4; };
  Bits leading = field(16), stride = field(32);
  for (int k = 0; k < 32 / size; k++) {
    Bits address = field(0);
    if (transposed) {
      address += index * size % width + index * size / width * (swizzle ? leading : stride);
      address += k % 8 * width + k / 8 * (swizzle ? stride : leading);
    } else {
      address += index / 8 * stride + index % 8 * width;
      address += swizzle ? k * size : k * size / 16 * leading + k * size % 16;
    }
    address ^= (address >> 7 & (width / 16 - 1)) << 4;
    Bits bits = 0;
    std::memcpy(&bits, memory.checked(true, address, size), size);
    line.set(k, bits, kind);
  }
}

// mma.sync of 16 x 8. Its operands are four registers of the result, four of A, two of B and four of the sum so far.
inline void multiply_in_warp(const Issue &issue, const TensorCore &core) {
  int kind = issue.instruction.kind;
  Line rows[16], columns[8];
  rows_from_registers(rows, issue, 4);
  for (int lane = 0; lane < LANES; lane++)
    for (int i = 0; i < 2; i++) columns[lane / 4].set_from_register(lane, i, issue.at(8 + i, lane), kind);
  for (int lane = 0; lane < LANES; lane++)
    for (int i = 0; i < 4; i++) {
      float sum = read_float(issue.at(10 + i, lane), FP32);
      issue.at(i, lane) = dot(core, rows[lane / 4 + i / 2 * 8], columns[lane % 4 * 2 + i % 2], kind, sum);
    }
}

// This warp's 16 rows of a wgmma. Its operands are the sums, A, B, whether to add, two signs and the transpositions.
inline void multiply_in_warp_group(const Issue &issue, const TensorCore &core, Memory &memory) {
  const Instruction &i = issue.instruction;
  static Line rows[16], columns[256];
  int width = i.variant, sums = width / 2, a = sums, b = a + (issue.has(A_IN_REGISTERS) ? 4 : 1);
  auto transposed = [&](int operand) { return i.kind != TF32 && issue.at(operand, 0); };
  if (issue.has(A_IN_REGISTERS))
    rows_from_registers(rows, issue, a);
  else
    for (int row = 0; row < 16; row++)
      line_from_shared(rows[row], memory, issue.at(a, 0), issue.warp.number % 4 * 16 + row, transposed(b + 4), i.kind);
  for (int column = 0; column < width; column++)
    line_from_shared(columns[column], memory, issue.at(b, 0), column, transposed(i.operands - 1), i.kind);
  for (int lane = 0; lane < LANES; lane++)
    for (int n = 0; n < sums; n++) {
      float sum = issue.at(b + 1, lane) & 1 ? read_float(issue.at(n, lane), FP32) : 0;
      const Line &row = rows[lane / 4 + n % 4 / 2 * 8], &column = columns[n / 4 * 8 + lane % 4 * 2 + n % 2];
      issue.at(n, lane) = dot(core, row, column, i.kind, sum);
    }
}
