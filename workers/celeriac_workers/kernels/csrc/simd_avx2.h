// AVX2 with FMA. Include simd.h instead.
#pragma once

using Vec = __m256;  // Also holds 32-bit integers and pairs of int16, where a function says so.
using Mask = __m256i;

constexpr Size LANES = 8;
// Two sums for each row, two vectors of weights, an input and a product fill the 16 registers.
constexpr Size TILE_ROWS = 6;

inline Vec broadcast(float value) { return _mm256_set1_ps(value); }
inline Vec fma(Vec a, Vec b, Vec c) { return _mm256_fmadd_ps(a, b, c); }
// Both give `b` if either is NaN.
inline Vec min(Vec a, Vec b) { return _mm256_min_ps(a, b); }
inline Vec max(Vec a, Vec b) { return _mm256_max_ps(a, b); }
inline Vec abs(Vec values) { return _mm256_andnot_ps(broadcast(-0.0f), values); }
inline Vec round(Vec values) {
  return _mm256_round_ps(values, _MM_FROUND_TO_NEAREST_INT | _MM_FROUND_NO_EXC);
}

// `exponents` are whole numbers within float32's range.
inline Vec times_power_of_two(Vec values, Vec exponents) {
  constexpr int EXPONENT_BIAS = 127, FRACTION_BITS = 23;
  const __m256i biased = _mm256_cvtps_epi32(exponents + broadcast(EXPONENT_BIAS));
  return values * _mm256_castsi256_ps(_mm256_slli_epi32(biased, FRACTION_BITS));
}

inline Mask first_lanes(Size count) {
  const __m256i limit = _mm256_set1_epi32(static_cast<int>(std::clamp<Size>(count, 0, LANES)));
  return _mm256_cmpgt_epi32(limit, _mm256_setr_epi32(0, 1, 2, 3, 4, 5, 6, 7));
}
inline Vec select(Mask mask, Vec chosen, Vec otherwise) {
  return _mm256_blendv_ps(otherwise, chosen, _mm256_castsi256_ps(mask));
}
inline Vec load(const float* from) { return _mm256_loadu_ps(from); }
inline Vec load(const float* from, Mask mask) { return _mm256_maskload_ps(from, mask); }
inline void store(float* to, Vec values) { _mm256_storeu_ps(to, values); }
inline void store(float* to, Vec values, Mask mask) { _mm256_maskstore_ps(to, mask, values); }

inline __m128 low_half(Vec values) { return _mm256_castps256_ps128(values); }
inline __m128 high_half(Vec values) { return _mm256_extractf128_ps(values, 1); }

inline float sum_of_lanes(Vec values) {
  const __m128 four = low_half(values) + high_half(values);
  const __m128 two = four + _mm_movehl_ps(four, four);
  return two[0] + two[1];
}

inline float max_of_lanes(Vec values) {
  const __m128 four = _mm_max_ps(low_half(values), high_half(values));
  const __m128 two = _mm_max_ps(four, _mm_movehl_ps(four, four));
  return std::max(two[0], two[1]);
}

// Four sums at once take fewer shuffles than one at a time.
inline void store_sums_of_lanes(float* to, const Vec (&four)[4]) {
  const Vec halves =
      _mm256_hadd_ps(_mm256_hadd_ps(four[0], four[1]), _mm256_hadd_ps(four[2], four[3]));
  _mm_storeu_ps(to, low_half(halves) + high_half(halves));
}

// a0 b0 a1 b1 ... The first half goes to `first`.
inline void interleave(Vec a, Vec b, Vec& first, Vec& second) {
  const Vec low = _mm256_unpacklo_ps(a, b), high = _mm256_unpackhi_ps(a, b);
  first = _mm256_permute2f128_ps(low, high, 0x20);
  second = _mm256_permute2f128_ps(low, high, 0x31);
}

// Rounds two vectors to int16, and keeps their order.
inline Vec to_int16(Vec first, Vec second) {
  const __m256i packed = _mm256_packs_epi32(_mm256_cvtps_epi32(first), _mm256_cvtps_epi32(second));
  return _mm256_castsi256_ps(_mm256_permute4x64_epi64(packed, _MM_SHUFFLE(3, 1, 2, 0)));
}
inline Vec from_int32(Vec integers) { return _mm256_cvtepi32_ps(_mm256_castps_si256(integers)); }

// Adds both products of each pair of int16 to its 32-bit sum. In assembly, because GCC reorders
// the intrinsics until the sums no longer fit in registers.
inline void add_int16_products(Vec& sums, Vec a, Vec b) {
  Vec products;
  asm("vpmaddwd %3, %2, %1\n\tvpaddd %1, %0, %0" : "+x"(sums), "=&x"(products) : "x"(a), "x"(b));
}
