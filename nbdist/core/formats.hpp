// A format defines the storage type of elements (`Stored`) and the type in which they are reduced
// (`Wide`). Its `Converter` converts between them without branches, on vectors of any width.
#pragma once

#include <cstddef>
#include <cstdint>

#ifdef __x86_64__
#include <immintrin.h>
#endif

namespace nbdist {

// Declares the vector type, since an alias template cannot carry the attribute portably.
template <class T, size_t width>
struct VectorOf {
  typedef T type __attribute__((vector_size(width * sizeof(T))));
};

// A GCC/Clang vector: operators apply elementwise, and a cast reinterprets the bits.
template <class T, size_t width>
using Vector = typename VectorOf<T, width>::type;

// The format of a type that is reduced as it is stored.
template <class T>
struct NativeFormat {
  using Stored = T;
  using Wide = T;

  // The identity conversion.
  template <size_t width>
  struct Converter {
    static Vector<T, width> widen(Vector<T, width> values) { return values; }
    static Vector<T, width> narrow(Vector<T, width> values) { return values; }
  };
};

// The vector types and rounding that both 16-bit float formats use.
template <size_t width>
struct HalfVectors {
  using Halves = Vector<uint16_t, width>;
  using Bits = Vector<uint32_t, width>;
  using Floats = Vector<float, width>;
  static constexpr uint32_t kSign = 0x8000'0000, kInfinity = 0x7f80'0000;

  // Drops the low `bit_count` bits, rounding to nearest with ties to even.
  static Bits round_low_bits(Bits bits, int bit_count) {
    return (bits + ((1u << (bit_count - 1)) - 1) + (bits >> bit_count & 1)) >> bit_count;
  }
};

// The bfloat16 format: the upper 16 bits of a float.
struct BFloat16 {
  using Stored = uint16_t;
  using Wide = float;

  // Converts between bfloat16 and float.
  template <size_t width, class Types = HalfVectors<width>, class Bits = typename Types::Bits>
  struct Converter {
    static auto widen(typename Types::Halves halves) {
      return (typename Types::Floats)(__builtin_convertvector(halves, Bits) << 16);
    }
    static auto narrow(typename Types::Floats values) {
      const Bits bits =
          values != values ? Bits{} + 0x7fc0 : Types::round_low_bits((Bits)values, 16);
      return __builtin_convertvector(bits, typename Types::Halves);
    }
  };
};

#ifdef __x86_64__
// These widths are used only on CPUs that convert them in one instruction.
[[gnu::target("f16c")]] inline void convert(const Vector<uint16_t, 8>& source,
                                            Vector<float, 8>& destination) {
  destination = _mm256_cvtph_ps((__m128i)source);
}
[[gnu::target("f16c")]] inline void convert(const Vector<float, 8>& source,
                                            Vector<uint16_t, 8>& destination) {
  destination = (Vector<uint16_t, 8>)_mm256_cvtps_ph(source, _MM_FROUND_TO_NEAREST_INT);
}
[[gnu::target("avx512f")]] inline void convert(const Vector<uint16_t, 16>& source,
                                               Vector<float, 16>& destination) {
  destination = _mm512_maskz_cvtph_ps(0xffff, (__m256i)source);
}
[[gnu::target("avx512f")]] inline void convert(const Vector<float, 16>& source,
                                               Vector<uint16_t, 16>& destination) {
  destination =
      (Vector<uint16_t, 16>)_mm512_maskz_cvtps_ph(0xffff, source, _MM_FROUND_TO_NEAREST_INT);
}
#endif

// The IEEE binary16 format: 13 fewer fraction bits than a float, and an exponent bias of 15 instead
// of 127.
struct Float16 {
  using Stored = uint16_t;
  using Wide = float;
  static constexpr uint32_t kRebias = (127 - 15) << 23;
  // Floats just above 0.5 are 2^-24 apart, like float16 subnormals. Adding 0.5 therefore turns a
  // small float into correctly rounded float16 bits, and subtracting it does the reverse.
  static constexpr uint32_t kOneHalf = 0x3f00'0000;

  // Converts between float16 and float.
  template <size_t width, class Types = HalfVectors<width>, class Bits = typename Types::Bits,
            class Floats = typename Types::Floats>
  struct Converter {
    static Floats widen(typename Types::Halves halves) {
      if constexpr (Floats result; width >= 8) return convert(halves, result), result;
      const Bits bits = __builtin_convertvector(halves, Bits), magnitude = bits & 0x7fff;
      const Bits subnormal = (Bits)((Floats)(magnitude + kOneHalf) - 0.5f);
      const Bits normal = (magnitude << 13) + kRebias;
      const Bits finite = magnitude < 0x400 ? subnormal : normal;
      return (Floats)((bits << 16 & Types::kSign) |
                      (magnitude < 0x7c00 ? finite : normal + kRebias));
    }
    static typename Types::Halves narrow(Floats values) {
      if constexpr (typename Types::Halves result; width >= 8)
        return convert(values, result), result;
      const Bits magnitude = (Bits)values & ~Types::kSign;
      const Bits subnormal = (Bits)((Floats)magnitude + 0.5f) - kOneHalf;
      const Bits normal = Types::round_low_bits(magnitude - kRebias, 13);
      const Bits finite = (Floats)magnitude < 0x1p-14f ? subnormal : normal;
      const Bits non_finite = magnitude > Types::kInfinity ? Bits{} + 0x7e00 : Bits{} + 0x7c00;
      const Bits sign = ((Bits)values & Types::kSign) >> 16;
      return __builtin_convertvector(sign | ((Floats)magnitude < 0x1p16f ? finite : non_finite),
                                     typename Types::Halves);
    }
  };
};

}  // namespace nbdist
