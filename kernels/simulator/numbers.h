// PTX's types of number, as the bits of a register.
#pragma once

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <cstring>

using Bits = uint64_t;

enum Kind { UNSIGNED, SIGNED, FP32, FP16, BF16, TF32 };

template <class To, class From>
inline To bit_cast(From from) {
  To to = 0;
  std::memcpy(&to, &from, std::min(sizeof to, sizeof from));
  return to;
}

inline bool is_integer(int kind) { return kind == UNSIGNED || kind == SIGNED; }

inline Bits low_bits(Bits x, int count) { return count >= 64 ? x : x & ((Bits(1) << count) - 1); }

inline int64_t read_integer(Bits x, int kind, int bits) {
  return kind == SIGNED ? int64_t(x << (64 - bits)) >> (64 - bits) : int64_t(low_bits(x, bits));
}

inline double read_float(Bits x, int kind) {
  switch (kind) {
    case FP16: return float(bit_cast<_Float16>(uint16_t(x)));
    case BF16: return bit_cast<float>(uint32_t(x) << 16);
    case TF32: return bit_cast<float>(uint32_t(x) & ~0x1FFFu);
    default: return bit_cast<float>(uint32_t(x));
  }
}

// To nearest, and with the one NaN that a GPU makes.
inline Bits write_float(double x, int kind) {
  if (std::isnan(x)) return kind == FP32 || kind == TF32 ? 0x7FFFFFFF : 0x7FFF;
  if (kind == FP16) return bit_cast<uint16_t>(_Float16(x));
  uint32_t bits = bit_cast<uint32_t>(float(x));
  if (kind == TF32) return (bits + (std::isfinite(x) ? 0x1000 : 0)) & ~0x1FFFu;
  return kind == BF16 ? (bits + 0x7FFF + (bits >> 16 & 1)) >> 16 : bits;
}

inline double flush_to_zero(double x) { return std::fabs(x) < 0x1p-126 ? std::copysign(0.0, x) : x; }

// The larger number if `sign` is 1, and the smaller if it is -1. A NaN loses unless it is to be kept.
inline double extreme(double a, double b, int sign, bool keeps_nan) {
  if (std::isnan(a) || std::isnan(b)) return keeps_nan ? NAN : std::isnan(a) ? b : a;
  if (a == b) return std::signbit(a) == (sign < 0) ? a : b;
  return sign * a > sign * b ? a : b;
}
