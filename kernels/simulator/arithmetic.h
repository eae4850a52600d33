// The instructions in which each lane works on its own registers.
#pragma once

#include "state.h"

template <class Function>
void on_integers(const Issue &issue, Function function) {
  const Instruction &i = issue.instruction;
  issue.for_each_lane([&](int lane) {
    Bits result = 0;
    for (int shift = 0; shift < 16 * i.halves; shift += 16) {
      auto operand = [&](int number) { return read_integer(issue.at(number, lane) >> shift, i.kind, i.bits); };
      result |= low_bits(function(operand(1), operand(2), int64_t(issue.at(3, lane))), i.bits) << shift;
    }
    issue.at(0, lane) = result;
  });
}

template <class Function>
void on_floats(const Issue &issue, Function function) {
  const Instruction &i = issue.instruction;
  auto flushed = [&](double x) { return issue.has(FLUSHES) ? flush_to_zero(x) : x; };
  issue.for_each_lane([&](int lane) {
    Bits result = 0;
    for (int shift = 0; shift < 16 * i.halves; shift += 16) {
      auto operand = [&](int number) { return flushed(read_float(issue.at(number, lane) >> shift, i.kind)); };
      result |= write_float(flushed(function(operand(1), operand(2), operand(3))), i.kind) << shift;
    }
    issue.at(0, lane) = result;
  });
}

// The result is `function(operand)`, where operand(n) is the lane's register.
template <class Function>
void on_bits(const Issue &issue, Function function) {
  issue.for_each_lane(
      [&](int lane) { issue.at(0, lane) = function([&](int number) { return issue.at(number, lane); }); });
}

inline Bits permute_bytes(Bits low, Bits high, Bits selectors) {
  Bits source = low_bits(low, 32) | high << 32, result = 0;
  for (int byte = 0; byte < 4; byte++) {
    int selector = selectors >> 4 * byte & 15;
    Bits chosen = source >> 8 * (selector & 7) & 255;
    result |= (selector & 8 ? (chosen >> 7) * 255 : chosen) << 8 * byte;
  }
  return result;
}

inline Bits look_up_logic(Bits a, Bits b, Bits c, Bits table) {
  Bits result = 0;
  for (int row = 0; row < 8; row++)
    if (table >> row & 1) result |= (row & 4 ? a : ~a) & (row & 2 ? b : ~b) & (row & 1 ? c : ~c);
  return low_bits(result, 32);
}

inline Bits shift_right(const Instruction &i, Bits x, uint32_t count) {
  if (i.kind == SIGNED) return low_bits(read_integer(x, SIGNED, i.bits) >> std::min(count, 63u), i.bits);
  return count >= 64 ? 0 : low_bits(x, i.bits) >> count;
}

inline Bits funnel_shift(Bits low, Bits high, Bits count, bool right, bool clamps) {
  Bits both = low_bits(low, 32) | high << 32;
  int shift = clamps ? std::min<Bits>(low_bits(count, 32), 32) : count & 31;
  return low_bits(right ? both >> shift : both << shift >> 32, 32);
}

inline Bits insert_field(Bits field, Bits base, Bits position, Bits length, int bits) {
  Bits mask = low_bits(~Bits(0), length & 255) << (position & 255);
  return low_bits((base & ~mask) | (field << (position & 255) & mask), bits);
}

// A comparison has a bit each for less, equal, greater and unordered.
inline bool compare(const Instruction &i, Bits x, Bits y) {
  if (is_integer(i.kind)) {
    int64_t a = read_integer(x, i.kind, i.bits), b = read_integer(y, i.kind, i.bits);
    return i.variant & (a == b ? 2 : (i.kind == SIGNED ? a < b : Bits(a) < Bits(b)) ? 1 : 4);
  }
  double a = read_float(x, i.kind), b = read_float(y, i.kind);
  return i.variant & (a < b ? 1 : a == b ? 2 : a > b ? 4 : 8);
}

inline Bits convert(const Instruction &i, Bits x) {
  if (is_integer(i.source_kind)) {
    int64_t number = read_integer(x, i.source_kind, i.source_bits);
    return is_integer(i.kind) ? read_integer(number, i.kind, i.bits) : write_float(number, i.kind);
  }
  double number = read_float(x, i.source_kind);
  if (!is_integer(i.kind)) return write_float(number, i.kind);
  return low_bits(std::isnan(number) ? 0 : int64_t(std::clamp(number, -0x1p31, 0x1p31 - 1)), i.bits);
}

inline void pack(const Issue &issue) {
  int parts = issue.instruction.operands - 1, bits = issue.instruction.bits / parts;
  on_bits(issue, [&](auto operand) {
    Bits whole = 0;
    for (int part = 0; part < parts; part++) whole |= low_bits(operand(1 + part), bits) << bits * part;
    return whole;
  });
}

inline void unpack(const Issue &issue) {
  int parts = issue.instruction.operands - 1, bits = issue.instruction.bits / parts;
  issue.for_each_lane([&](int lane) {
    Bits whole = issue.at(parts, lane);
    for (int part = 0; part < parts; part++) issue.at(part, lane) = low_bits(whole >> bits * part, bits);
  });
}

#define INTEGERS(expression) on_integers(issue, [&](int64_t a, int64_t b, int64_t c) -> Bits { return expression; })
#define FLOATS(expression) on_floats(issue, [&](double a, double b, double c) -> double { return expression; })
#define EITHER(of_integers, of_floats) (is_integer(i.kind) ? INTEGERS(of_integers) : FLOATS(of_floats))
#define BITS(expression) on_bits(issue, [&](auto r) -> Bits { return expression; })

inline void compute(const Issue &issue) {
  const Instruction &i = issue.instruction;
  auto integer = [&](Bits x) { return read_integer(x, i.kind, i.bits); };
  auto from_fp32 = [&](Bits x) { return write_float(read_float(x, FP32), i.kind); };
  switch (i.operation) {
    case OP_mov: return BITS(low_bits(r(1), i.bits));
    case OP_pack: return pack(issue);
    case OP_unpack: return unpack(issue);
    case OP_add: return EITHER(a + b, a + b);
    case OP_sub: return EITHER(a - b, a - b);
    case OP_mul: return EITHER(a * b, a * b);
    case OP_mad: return INTEGERS(a * b + c);
    case OP_mulhi: return INTEGERS(Bits(__int128(a) * b >> i.bits));
    case OP_mulwide: return BITS(low_bits(integer(r(1)) * integer(r(2)), 2 * i.bits));
    case OP_madwide: return BITS(low_bits(integer(r(1)) * integer(r(2)) + r(3), 2 * i.bits));
    case OP_div: return EITHER(b ? a / b : -1, issue.has(APPROXIMATE) ? a * float(1 / b) : a / b);
    case OP_rem: return INTEGERS(b ? a % b : -1);
    case OP_min: return EITHER(std::min(a, b), extreme(a, b, -1, issue.has(KEEPS_NAN)));
    case OP_max: return EITHER(std::max(a, b), extreme(a, b, 1, issue.has(KEEPS_NAN)));
    case OP_abs: return EITHER(a < 0 ? -a : a, std::fabs(a));
    case OP_neg: return EITHER(-a, -a);
    case OP_fma: return FLOATS(i.kind == FP32 ? std::fmaf(a, b, c) : a * b + c);
    case OP_ex2: return FLOATS(std::exp2(a));
    case OP_lg2: return FLOATS(std::log2(a));
    case OP_rcp: return FLOATS(1 / a);
    case OP_and_: return INTEGERS(a & b);
    case OP_or_: return INTEGERS(a | b);
    case OP_xor_: return INTEGERS(a ^ b);
    case OP_not_: return INTEGERS(~a);
    case OP_popc: return INTEGERS(__builtin_popcountll(a));
    case OP_shl: return BITS(uint32_t(r(2)) >= 64 ? 0 : low_bits(r(1) << uint32_t(r(2)), i.bits));
    case OP_shr: return BITS(shift_right(i, r(1), r(2)));
    case OP_shf: return BITS(funnel_shift(r(1), r(2), r(3), i.variant, issue.has(CLAMPS)));
    case OP_bfe: return INTEGERS(read_integer(a >> (b & 255), i.kind, c & 255));
    case OP_bfi: return BITS(insert_field(r(1), r(2), r(3), r(4), i.bits));
    case OP_prmt: return BITS(permute_bytes(r(1), r(2), r(3)));
    case OP_lop3: return BITS(look_up_logic(r(1), r(2), r(3), r(4)));
    case OP_selp: return BITS(low_bits(r(3) & 1 ? r(1) : r(2), i.bits));
    case OP_setp: return BITS(compare(i, r(1), r(2)));
    case OP_cvt: return BITS(convert(i, r(1)));
    case OP_cvt2: return BITS(from_fp32(r(1)) << 16 | from_fp32(r(2)));
    default: throw std::runtime_error("the simulator lacks this instruction");
  }
}
