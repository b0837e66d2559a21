// The types of Triton's IR: the bits of each in memory (Stored), and its value in a kernel's arena (Held).
#pragma once

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <cstring>

template <class To, class From>
To bit_cast(From from) {
  To to;
  memcpy(&to, &from, sizeof to);
  return to;
}

inline float power_of_two(int exponent) { return bit_cast<float>((exponent + 127) << 23); }

template <class StoredType, class HeldType = StoredType>
struct Plain {
  using Stored = StoredType;
  using Held = HeldType;
  static Held decode(Stored bits) { return bits; }
  static Stored encode(Held value) { return value; }
};

struct Float16 {
  using Stored = int16_t;
  using Held = float;
  static float decode(int16_t bits) { return bit_cast<_Float16>(bits); }
  static int16_t encode(float value) { return bit_cast<int16_t>(_Float16(value)); }
};

struct BFloat16 {
  using Stored = int16_t;
  using Held = float;
  static float decode(int16_t bits) { return bit_cast<float>(uint32_t(bits) << 16); }

  // To the nearest, ties to even.
  static int16_t encode(float value) {
    uint32_t bits = bit_cast<uint32_t>(value);
    return value != value ? 0x7fff : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
  }
};

// Which bits are not numbers: as in IEEE 754; only all ones; or only the negative zero, as on AMD's gfx942.
enum class Specials { IEEE, FN, FNUZ };

template <int FRACTION_BITS, int BIAS, int LARGEST, Specials SPECIALS>
struct Float8 {
  using Stored = int8_t;
  using Held = float;

  static float decode(int8_t bits) {
    int exponent = (bits & 127) >> FRACTION_BITS;
    int fraction = bits & ((1 << FRACTION_BITS) - 1);
    int significand = exponent ? fraction + (1 << FRACTION_BITS) : fraction;
    float size = significand * power_of_two(std::max(exponent, 1) - BIAS - FRACTION_BITS);
    if (SPECIALS == Specials::FNUZ && bits == -128) size = NAN;
    if (size > LARGEST) size = SPECIALS == Specials::IEEE && !fraction ? INFINITY : NAN;
    return bits < 0 ? -size : size;
  }

  // To the nearest, saturating.
  static int8_t encode(float value) {
    if (value != value) return SPECIALS == Specials::FNUZ ? -128 : 127;
    float size = std::min<float>(std::fabs(value), LARGEST);
    int exponent = std::max((bit_cast<int>(size) >> 23) - 127, 1 - BIAS);
    int significand = std::nearbyint(size * power_of_two(FRACTION_BITS - exponent));
    int bits = ((exponent + BIAS - 1) << FRACTION_BITS) + significand;
    bool negative = std::signbit(value) && (bits || SPECIALS != Specials::FNUZ);
    return negative ? bits | 128 : bits;
  }
};

// Calls `visit` with an instance of each format, and its name in the IR.
template <class Visit>
void for_each_narrow_float(Visit visit) {
  visit(Float16(), "f16");
  visit(BFloat16(), "bf16");
  visit(Float8<3, 7, 448, Specials::FN>(), "f8E4M3FN");
  visit(Float8<2, 15, 57344, Specials::IEEE>(), "f8E5M2");
  visit(Float8<3, 8, 240, Specials::FNUZ>(), "f8E4M3FNUZ");
}

template <class Visit>
void for_each_format(Visit visit) {
  visit(Plain<int8_t, int32_t>(), "i8");
  visit(Plain<int16_t, int32_t>(), "i16");
  visit(Plain<int32_t>(), "i32");
  visit(Plain<int64_t>(), "i64");
  visit(Plain<float>(), "f32");
  visit(Plain<double>(), "f64");
  for_each_narrow_float(visit);
}
