// The exponential and the activation functions, each to within a few of float32's last digits.
#pragma once

#include "simd.h"

// Coefficients start with the highest power.
template <int COUNT>
inline Vec polynomial(Vec x, const float (&coefficients)[COUNT]) {
  Vec result = broadcast(coefficients[0]);
  for (int i = 1; i < COUNT; i++) result = fma(result, x, broadcast(coefficients[i]));
  return result;
}

// e^x = 2^n e^r, where r is small enough for a short Taylor series.
inline Vec exp(Vec x) {
  // Beyond this no sum would notice, and products would turn denormal, which is slow.
  constexpr float LIMIT = 60;
  constexpr float LOG2_E = 1.44269504f;
  // ln 2 in two parts. The first has so few digits that its product with n is exact.
  constexpr float LN2_HIGH = 0.693359375f, LN2_LOW = -2.12194440e-4f;
  constexpr float TAYLOR[] = {1.f / 720, 1.f / 120, 1.f / 24, 1.f / 6, 1.f / 2, 1, 1};

  x = min(broadcast(LIMIT), max(broadcast(-LIMIT), x));
  const Vec n = round(x * LOG2_E);
  const Vec r = fma(n, broadcast(-LN2_LOW), fma(n, broadcast(-LN2_HIGH), x));
  return times_power_of_two(polynomial(r, TAYLOR), n);
}

// x Φ(x), with erfc from formula 7.1.28 of Abramowitz and Stegun.
inline Vec gelu(Vec x) {
  constexpr float ERFC[] = {4.30638e-5f,   2.765672e-4f,  1.520143e-4f, 9.2705272e-3f,
                            4.22820123e-2f, 7.05230784e-2f, 1};
  constexpr float SQRT_HALF = 0.707106781f;
  constexpr float LIMIT = 8;  // erfc is 0 by then, and the 16th power is still finite.

  const Vec magnitude = min(broadcast(LIMIT), abs(x));
  Vec power = polynomial(magnitude * SQRT_HALF, ERFC);
  for (int squarings = 0; squarings < 4; squarings++) power *= power;
  return max(broadcast(0), x) - 0.5f * magnitude / power;
}

// GELU's tanh form, by (1 + tanh u) / 2 = sigmoid 2u.
inline Vec gelu_tanh(Vec x) {
  constexpr float SLOPE = 2 * 0.797884561f;  // 2 √(2/π)
  constexpr float CUBIC = 0.044715f;
  return x / (1 + exp(x * fma(x * x, broadcast(-SLOPE * CUBIC), broadcast(-SLOPE))));
}

inline Vec silu(Vec x) { return x / (1 + exp(-x)); }

// In the order of ACTIVATIONS in interface.py.
enum class Activation : Size { NONE, RELU, GELU, GELU_TANH, SILU };

inline Vec activate(Activation activation, Vec x) {
  switch (activation) {
    case Activation::RELU: return max(broadcast(0), x);
    case Activation::GELU: return gelu(x);
    case Activation::GELU_TANH: return gelu_tanh(x);
    case Activation::SILU: return silu(x);
    case Activation::NONE: break;
  }
  return x;
}
