// Vector loads and stores of each tensor dtype, as float32 and at any alignment.
#pragma once

#include "vec.h"

namespace tk::cpu::TK_ISA {

// A mask of 0 to 64 bytes.
TK_INLINE uint64_t first_bytes(int64_t count) {
  return count > 0 ? ~uint64_t(0) >> (64 - count) : 0;
}

template <DType D>
struct Element {
  static constexpr int64_t kSize = size_of(D);

  static TK_INLINE Vec load(const char* from) {
    if constexpr (D == DType::Float32) return load_as<Vec>(from);
    if constexpr (D == DType::BFloat16) return from_bf16(load_as<Halves>(from));
    if constexpr (D == DType::Float16) return from_fp16(load_as<Halves>(from));
    if constexpr (D == DType::Bool) return __builtin_convertvector(Ints(load_bytes(from)), Vec);
    if constexpr (D == DType::Int8) return __builtin_convertvector(load_signed_bytes(from), Vec);
  }

  static TK_INLINE void store(char* to, Vec v) {
    if constexpr (D == DType::Float32) TK_ISA::store(to, v);
    if constexpr (D == DType::BFloat16) TK_ISA::store(to, to_bf16(v));
    if constexpr (D == DType::Float16) TK_ISA::store(to, to_fp16(v));
  }

  // For tails and odd strides: touches `count` elements only. The other lanes load as zero.
  __attribute__((noinline)) static Vec gather(const char* from, int64_t stride, int64_t count) {
#ifdef __AVX512F__
    if (stride == kSize) {
      const __m512i dense = _mm512_maskz_loadu_epi8(first_bytes(count * kSize), from);
      return load(reinterpret_cast<const char*>(&dense));
    }
#endif
    char bytes[kLanes * kSize] = {};
    for (int64_t i = 0; i < count; ++i) {
      __builtin_memcpy(bytes + i * kSize, from + i * stride, kSize);
    }
    return load(bytes);
  }

  __attribute__((noinline)) static void scatter(char* to, int64_t stride, int64_t count, Vec v) {
    char bytes[sizeof(Vec)] = {};
    store(bytes, v);
#ifdef __AVX512F__
    if (D == DType::Float32 && stride == kSize) {
      return _mm512_mask_storeu_epi8(to, first_bytes(count * kSize), load_as<__m512i>(bytes));
    }
#endif
    for (int64_t i = 0; i < count; ++i) {
      __builtin_memcpy(to + i * stride, bytes + i * kSize, kSize);
    }
  }
};

template <class Body>
TK_INLINE void with_float_element(DType dtype, const Body& body) {
  if (dtype == DType::Float32) return body(Element<DType::Float32>{});
  if (dtype == DType::BFloat16) return body(Element<DType::BFloat16>{});
  return body(Element<DType::Float16>{});
}

}  // namespace tk::cpu::TK_ISA
