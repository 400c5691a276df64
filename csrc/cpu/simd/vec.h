// The vector type. Everything in this folder is compiled once per instruction set, in a namespace
// named TK_ISA. Arithmetic uses the compiler's vector operators; intrinsics appear only here.
#pragma once

#if defined(__AVX2__)
#include <immintrin.h>
#elif defined(__ARM_NEON)
#include <arm_neon.h>
#else
#error "the CPU kernels need AVX2 or NEON"
#endif

#include <utility>

#include "../../view.h"

#define TK_UNROLL _Pragma("GCC unroll 32")
#define TK_INLINE_LAMBDA __attribute__((always_inline))

namespace tk::cpu::TK_ISA {

#if defined(__AVX512F__)
constexpr int kLanes = 16, kRegisters = 32;
#elif defined(__AVX2__)
constexpr int kLanes = 8, kRegisters = 16;
#else
constexpr int kLanes = 4, kRegisters = 32;
#endif

#ifdef __AVX512BF16__
constexpr bool kHasPairDot = true;
#else
constexpr bool kHasPairDot = false;
#endif

using Vec = float __attribute__((vector_size(4 * kLanes)));
using Ints = int32_t __attribute__((vector_size(4 * kLanes)));
using Words = uint32_t __attribute__((vector_size(4 * kLanes)));
using Halves = uint16_t __attribute__((vector_size(2 * kLanes)));

constexpr float kInfinity = __builtin_inff();

template <class T>
TK_INLINE T load_as(const void* from) {
  T value;
  __builtin_memcpy(&value, from, sizeof value);
  return value;
}
template <class T>
TK_INLINE void store(void* to, T value) {
  __builtin_memcpy(to, &value, sizeof value);
}
TK_INLINE Vec load(const float* from) { return load_as<Vec>(from); }
TK_INLINE Vec splat(float x) { return x - Vec{}; }

template <int... I>
TK_INLINE Ints lane_numbers(std::integer_sequence<int, I...>) {
  return Ints{I...};
}
TK_INLINE Ints lane_numbers() { return lane_numbers(std::make_integer_sequence<int, kLanes>{}); }

// Lane i of the result is lane Source[i] of a followed by b.
template <int... Source, class V>
TK_INLINE V shuffle(V a, V b) {
#ifdef __clang__
  return __builtin_shufflevector(a, b, Source...);
#else
  return __builtin_shuffle(a, b, Ints{Source...});
#endif
}

// The first (Half = 0) or second half of a[0], b[0], a[1], b[1], ..., in items of Unit lanes.
// Each stretch of Width lanes is zipped on its own.
template <int Half, int Unit, int Width = kLanes, class V, int... I>
TK_INLINE V zip(V a, V b, std::integer_sequence<int, I...>) {
  return shuffle<(I / Width * Width + Half * Width / 2 + I % Width / Unit / 2 * Unit + I % Unit +
                  I / Unit % 2 * kLanes)...>(a, b);
}

// The even (Odd = 0) or odd lanes of a followed by b.
template <int Odd, int... I>
TK_INLINE Vec unzip(Vec a, Vec b, std::integer_sequence<int, I...>) {
  return shuffle<(2 * I + Odd)...>(a, b);
}

// Lanes that are Distance apart change places.
template <int Distance, int... I>
TK_INLINE Vec swap_lanes(Vec v, std::integer_sequence<int, I...>) {
  return shuffle<(I ^ Distance)...>(v, v);
}

// Lane i of the result, for i below 4, is the sum of v[i].
TK_INLINE Vec sum_each(const Vec (&v)[4]) {
  constexpr auto kAll = std::make_integer_sequence<int, kLanes>{};
  const Vec low = zip<0, 1, 4>(v[0], v[1], kAll) + zip<1, 1, 4>(v[0], v[1], kAll);
  const Vec high = zip<0, 1, 4>(v[2], v[3], kAll) + zip<1, 1, 4>(v[2], v[3], kAll);
  Vec sums = zip<0, 2, 4>(low, high, kAll) + zip<1, 2, 4>(low, high, kAll);
  if constexpr (kLanes > 4) sums += swap_lanes<4 % kLanes>(sums, kAll);
  if constexpr (kLanes > 8) sums += swap_lanes<8 % kLanes>(sums, kAll);
  return sums;
}

// Reads N vectors as the rows of a matrix of items and rewrites it in column order. With kLanes
// vectors of single lanes, that is a transpose.
template <int Unit = 1, int N, class V>
TK_INLINE void interleave(V (&v)[N]) {
  constexpr auto kAll = std::make_integer_sequence<int, kLanes>{};
  TK_UNROLL for (int stage = 1; stage < N && Unit < kLanes; stage *= 2) {
    V next[N];
    TK_UNROLL for (int i = 0; i < N / 2; ++i) {
      next[2 * i] = zip<0, Unit>(v[i], v[i + N / 2], kAll);
      next[2 * i + 1] = zip<1, Unit>(v[i], v[i + N / 2], kAll);
    }
    TK_UNROLL for (int i = 0; i < N; ++i) v[i] = next[i];
  }
}

#if defined(__AVX512F__)

TK_INLINE Vec fma(Vec a, Vec b, Vec c) { return _mm512_fmadd_ps(a, b, c); }
TK_INLINE Vec max(Vec a, Vec b) { return _mm512_max_ps(a, b); }
TK_INLINE float sum(Vec v) { return _mm512_reduce_add_ps(v); }
TK_INLINE Words widen(Halves h) { return Words(_mm512_cvtepu16_epi32(__m256i(h))); }
TK_INLINE Halves narrow(Words w) { return Halves(_mm512_cvtepi32_epi16(__m512i(w))); }
TK_INLINE Words load_bytes(const char* p) {
  return Words(_mm512_cvtepu8_epi32(load_as<__m128i>(p)));
}
TK_INLINE Ints load_signed_bytes(const char* p) {
  return Ints(_mm512_cvtepi8_epi32(load_as<__m128i>(p)));
}
TK_INLINE Vec look_up(const Vec (&table)[1], Words index) {
  return _mm512_permutexvar_ps(__m512i(index), table[0]);
}
TK_INLINE Vec from_fp16(Halves h) { return _mm512_cvtph_ps(__m256i(h)); }
TK_INLINE Halves to_fp16(Vec v) { return Halves(_mm512_cvtps_ph(v, _MM_FROUND_TO_NEAREST_INT)); }
TK_INLINE void multiply_wide(Words a, uint32_t b, Words& high, Words& low) {
  const __m512i even = _mm512_mul_epu32(__m512i(a), _mm512_set1_epi32(b));
  const __m512i odd = _mm512_mul_epu32(_mm512_srli_epi64(__m512i(a), 32), _mm512_set1_epi32(b));
  high = Words(_mm512_mask_shuffle_epi32(odd, 0x5555, even, _MM_PERM_CDAB));
  low = Words(_mm512_mask_shuffle_epi32(even, 0xAAAA, odd, _MM_PERM_CDAB));
}
TK_INLINE Vec fraction(Vec x) { return _mm512_reduce_ps(x, _MM_FROUND_FLOOR | _MM_FROUND_NO_EXC); }
// p * 2^floor(x), or zero where that would be subnormal.
TK_INLINE Vec scale_by_floor(Vec p, Vec x) {
  return _mm512_maskz_scalef_ps(_mm512_cmp_ps_mask(x, splat(-126), _CMP_NLT_UQ), p, x);
}

#else

#if defined(__AVX2__)
TK_INLINE Vec fma(Vec a, Vec b, Vec c) { return _mm256_fmadd_ps(a, b, c); }
TK_INLINE Vec max(Vec a, Vec b) { return _mm256_max_ps(a, b); }
TK_INLINE Vec floor(Vec x) { return _mm256_floor_ps(x); }
TK_INLINE float sum(Vec v) {
  const __m128 four = _mm256_castps256_ps128(v) + _mm256_extractf128_ps(v, 1);
  return (four[0] + four[2]) + (four[1] + four[3]);
}
TK_INLINE Words widen(Halves h) { return Words(_mm256_cvtepu16_epi32(__m128i(h))); }
TK_INLINE Halves narrow(Words w) {
  return Halves(_mm_packus_epi32(_mm256_castsi256_si128(__m256i(w)),
                                 _mm256_extracti128_si256(__m256i(w), 1)));
}
TK_INLINE Words load_bytes(const char* p) {
  return Words(_mm256_cvtepu8_epi32(_mm_cvtsi64_si128(load_as<int64_t>(p))));
}
TK_INLINE Ints load_signed_bytes(const char* p) {
  return Ints(_mm256_cvtepi8_epi32(_mm_cvtsi64_si128(load_as<int64_t>(p))));
}
TK_INLINE Vec look_up(const Vec (&table)[2], Words index) {
  return _mm256_blendv_ps(_mm256_permutevar8x32_ps(table[0], __m256i(index)),
                          _mm256_permutevar8x32_ps(table[1], __m256i(index)), Vec(index << 28));
}
TK_INLINE Vec from_fp16(Halves h) { return _mm256_cvtph_ps(__m128i(h)); }
TK_INLINE Halves to_fp16(Vec v) { return Halves(_mm256_cvtps_ph(v, _MM_FROUND_TO_NEAREST_INT)); }
TK_INLINE void multiply_wide(Words a, uint32_t b, Words& high, Words& low) {
  const __m256i even = _mm256_mul_epu32(__m256i(a), _mm256_set1_epi32(b));
  const __m256i odd = _mm256_mul_epu32(_mm256_srli_epi64(__m256i(a), 32), _mm256_set1_epi32(b));
  high = Words(_mm256_blend_epi32(_mm256_srli_epi64(even, 32), odd, 0xAA));
  low = Words(_mm256_blend_epi32(even, _mm256_slli_epi64(odd, 32), 0xAA));
}
#else
TK_INLINE Vec fma(Vec a, Vec b, Vec c) { return vfmaq_f32(c, a, b); }
TK_INLINE Vec max(Vec a, Vec b) { return vmaxq_f32(a, b); }
TK_INLINE Vec floor(Vec x) { return vrndmq_f32(x); }
TK_INLINE float sum(Vec v) { return vaddvq_f32(v); }
TK_INLINE Words widen(Halves h) { return vmovl_u16(h); }
TK_INLINE Halves narrow(Words w) { return vmovn_u32(w); }
TK_INLINE Words load_bytes(const char* p) {
  return vmovl_u16(vget_low_u16(vmovl_u8(vcreate_u8(load_as<uint32_t>(p)))));
}
TK_INLINE Ints load_signed_bytes(const char* p) {
  return vmovl_s16(vget_low_s16(vmovl_s8(vcreate_s8(load_as<uint32_t>(p)))));
}
TK_INLINE Vec look_up(const Vec (&table)[4], Words index) {
  const uint8x16x4_t bytes = {
      {uint8x16_t(table[0]), uint8x16_t(table[1]), uint8x16_t(table[2]), uint8x16_t(table[3])}};
  return Vec(vqtbl4q_u8(bytes, uint8x16_t((index & 15u) * 0x04040404u + 0x03020100u)));
}
TK_INLINE Vec from_fp16(Halves h) { return vcvt_f32_f16(vreinterpret_f16_u16(h)); }
TK_INLINE Halves to_fp16(Vec v) { return vreinterpret_u16_f16(vcvt_f16_f32(v)); }
TK_INLINE void multiply_wide(Words a, uint32_t b, Words& high, Words& low) {
  const uint32x4_t first = vreinterpretq_u32_u64(vmull_n_u32(vget_low_u32(a), b));
  const uint32x4_t second = vreinterpretq_u32_u64(vmull_high_n_u32(a, b));
  high = vuzp2q_u32(first, second);
  low = vuzp1q_u32(first, second);
}
#endif

TK_INLINE Vec fraction(Vec x) { return x - floor(x); }
// 2^floor(x) for x from -126 to 128, and zero for the unit below that.
TK_INLINE Vec power_of_floor(Vec x) {
  // Adding 1.5 * 2^23 leaves an integer in the low bits, from where it moves into the exponent.
  return Vec(Words(floor(x) + (0x1.8p23f + 127)) << 23);
}
// p * 2^floor(x), or zero where that would be subnormal.
TK_INLINE Vec scale_by_floor(Vec p, Vec x) {
  return x < -126 ? Vec{} : x >= 128 ? splat(kInfinity) : p * power_of_floor(x);
}

#endif

template <int Distance = kLanes / 2>
TK_INLINE float largest(Vec v) {
  v = max(v, swap_lanes<Distance>(v, std::make_integer_sequence<int, kLanes>{}));
  if constexpr (Distance > 1) return largest<Distance / 2>(v);
  return v[0];
}

// sum += a * b, in place. With 16 registers and 12 sums, GCC's own choice of operands spills.
TK_INLINE void add_product(Vec& sum, Vec a, Vec b) {
#if defined(__AVX2__) && !defined(__AVX512F__)
  asm("vfmadd231ps %2, %1, %0" : "+x"(sum) : "x"(a), "x"(b));
#else
  sum = fma(a, b, sum);
#endif
}

// Sixteen floats in registers, of which each lane picks one by the low four bits of its index.
struct Table {
  Vec parts[16 / kLanes];

  Table() = default;
  TK_INLINE explicit Table(const char* from) {
    TK_UNROLL for (int i = 0; i < 16 / kLanes; ++i) parts[i] = load_as<Vec>(from + i * sizeof(Vec));
  }
  TK_INLINE Vec operator[](Words index) const { return look_up(parts, index); }
};

// Gives the values of 32 codes of 4 bits, of which the high half of a byte holds the first.
#if defined(__AVX2__) && !defined(__AVX512F__)

// A shuffle of floats across the register takes as long as four of bytes within its halves. So each
// byte of the floats has a table of its own.
class NibbleReader {
 public:
  static constexpr bool kKeepsOrder = true;

  NibbleReader() = default;
  TK_INLINE explicit NibbleReader(const char* levels) {
    char bytes[4][32];
    for (int i = 0; i < 128; ++i) bytes[i % 4][i / 4] = levels[i % 64];
    for (int i = 0; i < 4; ++i) planes_[i] = load_as<__m256i>(bytes[i]);
  }
  TK_INLINE NibbleReader scaled(Vec factor) const {
    NibbleReader reader = *this;
    reader.factor_ = factor;
    return reader;
  }
  TK_INLINE void read(const char* codes, Vec (&values)[4]) const {
    // Each code's byte goes where the unpacking below puts it in order.
    const __m256i places = _mm256_setr_epi16(0, 1, 4, 5, 8, 9, 12, 13, 2, 3, 6, 7, 10, 11, 14, 15) |
                           _mm256_set1_epi16(-256);
    const __m256i bytes =
        _mm256_shuffle_epi8(_mm256_broadcastsi128_si256(load_as<__m128i>(codes)), places);
    // The product has a second copy of the low half, which the shift leaves in the upper byte.
    const __m256i index =
        _mm256_srli_epi16(_mm256_mullo_epi16(bytes, _mm256_set1_epi16(0x1001)), 4);
    __m256i b[4];
    TK_UNROLL for (int i = 0; i < 4; ++i) b[i] = _mm256_shuffle_epi8(planes_[i], index);
    const __m256i low[] = {_mm256_unpacklo_epi8(b[0], b[1]), _mm256_unpackhi_epi8(b[0], b[1])};
    const __m256i high[] = {_mm256_unpacklo_epi8(b[2], b[3]), _mm256_unpackhi_epi8(b[2], b[3])};
    TK_UNROLL for (int i = 0; i < 2; ++i) {
      values[2 * i] = Vec(_mm256_unpacklo_epi16(low[i], high[i])) * factor_;
      values[2 * i + 1] = Vec(_mm256_unpackhi_epi16(low[i], high[i])) * factor_;
    }
  }

 private:
  __m256i planes_[4];
  Vec factor_ = {};
};

#else

class NibbleReader {
 public:
  // Of each two vectors, the first has the even codes and the second the odd ones.
  static constexpr bool kKeepsOrder = false;

  NibbleReader() = default;
  TK_INLINE explicit NibbleReader(const char* levels) : levels_(levels) {}
  TK_INLINE NibbleReader scaled(Vec factor) const {
    NibbleReader reader = *this;
    TK_UNROLL for (Vec& part : reader.levels_.parts) part *= factor;
    return reader;
  }
  TK_INLINE void read(const char* codes, Vec (&values)[32 / kLanes]) const {
    TK_UNROLL for (int i = 0; i < 16 / kLanes; ++i) {
      const Words bytes = load_bytes(codes + i * kLanes);
      values[2 * i] = levels_[bytes >> 4], values[2 * i + 1] = levels_[bytes];
    }
  }

 private:
  Table levels_;
};

#endif

TK_INLINE Vec abs(Vec v) { return Vec(Words(v) & 0x7FFFFFFFu); }
TK_INLINE Vec from_bf16(Halves h) { return Vec(widen(h) << 16); }

// A pair is two bfloat16 values in one lane, the first in the low half.
#ifdef __AVX512BF16__
TK_INLINE Halves to_bf16(Vec v) { return Halves(_mm512_cvtneps_pbh(v)); }
TK_INLINE Vec pair(Vec first, Vec second) {
  const Words order = Words(lane_numbers()) * 0x10001u + (uint32_t(kLanes) << 16);
  return Vec(_mm512_permutexvar_epi16(__m512i(order), __m512i(_mm512_cvtne2ps_pbh(second, first))));
}
TK_INLINE Vec dot_pairs(Vec a, Vec b, Vec c) {
  return _mm512_dpbf16_ps(c, __m512bh(a), __m512bh(b));
}
#else
TK_INLINE Halves to_bf16(Vec v) {
  const Words rounded = (Words(v) + 0x7FFFu + (Words(v) >> 16 & 1u)) >> 16;
  return narrow(v == v ? rounded : Words{} + 0x7FC0u);
}
Vec pair(Vec first, Vec second);  // never defined: callers test kHasPairDot
Vec dot_pairs(Vec a, Vec b, Vec c);
#endif

}  // namespace tk::cpu::TK_ISA
