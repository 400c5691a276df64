// Exponentials and activations, to about one float32 rounding.
#pragma once

#include "../../args.h"
#include "vec.h"

namespace tk::cpu::TK_ISA {

constexpr float kLog2e = 1.44269504f;

template <int N>
TK_INLINE Vec polynomial(Vec x, const float (&lowest_first)[N]) {
  Vec p = splat(lowest_first[N - 1]);
  TK_UNROLL for (int i = N - 2; i >= 0; --i) p = fma(p, x, splat(lowest_first[i]));
  return p;
}

// A minimax fit of 2^f on [0, 1), exact at 0. Relative error 8e-8.
constexpr float kExp2Fit[] = {
    1, 0.693151312f, 0.240164449f, 0.0557999155f, 0.0090170269f, 0.00186713169f};

TK_INLINE Vec exp2(Vec x) { return scale_by_floor(polynomial(fraction(x), kExp2Fit), x); }

// The same values for x below 128, as in a softmax, with fewer instructions.
TK_INLINE Vec bounded_exp2(Vec x) {
#ifdef __AVX512F__
  return exp2(x);
#else
  x = max(splat(-127), x);  // in this order, it keeps NaN
  return polynomial(fraction(x), kExp2Fit) * power_of_floor(x);
#endif
}

TK_INLINE Vec sigmoid(Vec x) { return 1.0f / (1.0f + exp2(x * -kLog2e)); }

// Near zero the formula with a sigmoid would cancel, so there it takes the Taylor series.
TK_INLINE Vec tanh(Vec x) {
  constexpr float kSeries[] = {1,
                               -1.0f / 3,
                               2.0f / 15,
                               -17.0f / 315,
                               62.0f / 2835,
                               -1382.0f / 155925,
                               21844.0f / 6081075,
                               -929569.0f / 638512875};
  const Vec far = 1.0f - 2.0f * sigmoid(-2.0f * abs(x));
  return abs(x) < 0.5f ? x * polynomial(x * x, kSeries) : x < 0 ? -far : far;
}

// (1 + erf(x / sqrt 2)) / 2.
TK_INLINE Vec normal_cdf(Vec x) {
  // A minimax fit of log2 of the tail beyond |x|. It moves GELU by at most 4e-8.
  constexpr float kFit[] = {-1,
                            -1.15110803f,
                            -0.459175817f,
                            -0.0526150702f,
                            0.00726029293f,
                            -0.000303772894f,
                            -0.000111457399f,
                            2.26337671e-05f,
                            -1.3636155e-06f};
  const Vec tail = exp2(polynomial(abs(x), kFit));
  return x > 0 ? 1.0f - tail : tail;
}

// (1 + tanh(u)) / 2 is sigmoid(2u), so these are twice the constants of the usual formula.
constexpr float kTanhGeluLinear = 1.59576912f, kTanhGeluCubic = 0.0713548163f;
constexpr float kQuickGeluSlope = 1.702f;

template <Activation A>
TK_INLINE Vec activate(Vec x) {
  if constexpr (A == Activation::Gelu) return x * normal_cdf(x);
  if constexpr (A == Activation::GeluTanh) {
    return x * sigmoid(x * (kTanhGeluLinear + kTanhGeluCubic * x * x));
  }
  if constexpr (A == Activation::Relu) return x < 0 ? Vec{} : x;  // keeps NaN
  if constexpr (A == Activation::Silu) return x * sigmoid(x);
  if constexpr (A == Activation::QuickGelu) return x * sigmoid(kQuickGeluSlope * x);
  if constexpr (A == Activation::ReluSquared) return x < 0 ? Vec{} : x * x;
}

struct Tangent {
  Vec value, slope;
};

template <Activation A>
TK_INLINE Tangent activate_with_slope(Vec x) {
  if constexpr (A == Activation::Gelu) {
    const Vec cdf = normal_cdf(x), density = 0.39894228f * exp2(x * x * (-0.5f * kLog2e));
    return {x * cdf, fma(x, density, cdf)};
  } else if constexpr (A == Activation::Relu) {
    return {activate<A>(x), x <= 0 ? Vec{} : splat(1)};
  } else if constexpr (A == Activation::ReluSquared) {
    return {activate<A>(x), x <= 0 ? Vec{} : x + x};
  } else {
    // The others are x * sigmoid(u).
    constexpr bool kCubic = A == Activation::GeluTanh;
    constexpr float kSlope = A == Activation::Silu ? 1 : kQuickGeluSlope;
    const Vec s = sigmoid(kCubic ? x * (kTanhGeluLinear + kTanhGeluCubic * x * x) : kSlope * x);
    const Vec du = kCubic ? kTanhGeluLinear + 3 * kTanhGeluCubic * x * x : splat(kSlope);
    return {x * s, fma(x * s * (1.0f - s), du, s)};
  }
}

// Where ReLU is off it passes nothing back, not even a NaN, as in torch.
template <Activation A>
TK_INLINE Vec times_slope(Vec grad, Vec slope) {
  if constexpr (A == Activation::Relu) return slope == 0 ? Vec{} : grad;
  if constexpr (A == Activation::ReluSquared) return slope == 0 ? Vec{} : grad * slope;
  return grad * slope;
}

template <auto Value>
struct Constant {
  static constexpr auto value = Value;
};

// Calls `body` with the activation as a compile-time constant.
template <class Body>
TK_INLINE void with_activation(Activation activation, const Body& body) {
  switch (activation) {
    case Activation::Gelu:
      return body(Constant<Activation::Gelu>{});
    case Activation::GeluTanh:
      return body(Constant<Activation::GeluTanh>{});
    case Activation::Relu:
      return body(Constant<Activation::Relu>{});
    case Activation::Silu:
      return body(Constant<Activation::Silu>{});
    case Activation::QuickGelu:
      return body(Constant<Activation::QuickGelu>{});
    case Activation::ReluSquared:
      return body(Constant<Activation::ReluSquared>{});
  }
}

}  // namespace tk::cpu::TK_ISA
