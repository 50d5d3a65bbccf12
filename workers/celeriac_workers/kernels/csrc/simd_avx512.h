// AVX-512 (F, BW and DQ), with or without VNNI. Include simd.h instead. simd_avx2.h describes the
// functions that the two share.
#pragma once

using Vec = __m512;
using Mask = __mmask16;

constexpr Size LANES = 16;
// Two sums for each row take 24 of the 32 registers.
constexpr Size TILE_ROWS = 12;

inline Vec broadcast(float value) { return _mm512_set1_ps(value); }
inline Vec fma(Vec a, Vec b, Vec c) { return _mm512_fmadd_ps(a, b, c); }
inline Vec min(Vec a, Vec b) { return _mm512_min_ps(a, b); }
inline Vec max(Vec a, Vec b) { return _mm512_max_ps(a, b); }
inline Vec abs(Vec values) { return _mm512_abs_ps(values); }
inline Vec round(Vec values) {
  return _mm512_roundscale_ps(values, _MM_FROUND_TO_NEAREST_INT | _MM_FROUND_NO_EXC);
}
inline Vec times_power_of_two(Vec values, Vec exponents) {
  return _mm512_scalef_ps(values, exponents);
}

inline Mask first_lanes(Size count) {
  return static_cast<Mask>((1u << std::clamp<Size>(count, 0, LANES)) - 1);
}
inline Vec select(Mask mask, Vec chosen, Vec otherwise) {
  return _mm512_mask_blend_ps(mask, otherwise, chosen);
}
inline Vec load(const float* from) { return _mm512_loadu_ps(from); }
inline Vec load(const float* from, Mask mask) { return _mm512_maskz_loadu_ps(mask, from); }
inline void store(float* to, Vec values) { _mm512_storeu_ps(to, values); }
inline void store(float* to, Vec values, Mask mask) { _mm512_mask_storeu_ps(to, mask, values); }

inline float sum_of_lanes(Vec values) { return _mm512_reduce_add_ps(values); }
inline float max_of_lanes(Vec values) { return _mm512_reduce_max_ps(values); }

inline void store_sums_of_lanes(float* to, const Vec (&four)[4]) {
  const Vec ab = _mm512_unpacklo_ps(four[0], four[1]) + _mm512_unpackhi_ps(four[0], four[1]);
  const Vec cd = _mm512_unpacklo_ps(four[2], four[3]) + _mm512_unpackhi_ps(four[2], four[3]);
  const Vec quarters = _mm512_shuffle_ps(ab, cd, _MM_SHUFFLE(1, 0, 1, 0)) +
                       _mm512_shuffle_ps(ab, cd, _MM_SHUFFLE(3, 2, 3, 2));
  const __m256 halves = _mm512_castps512_ps256(quarters) + _mm512_extractf32x8_ps(quarters, 1);
  _mm_storeu_ps(to, _mm256_castps256_ps128(halves) + _mm256_extractf128_ps(halves, 1));
}

inline void interleave(Vec a, Vec b, Vec& first, Vec& second) {
  const __m512i order = _mm512_setr_epi32(0, 16, 1, 17, 2, 18, 3, 19, 4, 20, 5, 21, 6, 22, 7, 23);
  first = _mm512_permutex2var_ps(a, order, b);
  second = _mm512_permutex2var_ps(a, _mm512_add_epi32(order, _mm512_set1_epi32(LANES / 2)), b);
}

inline Vec to_int16(Vec first, Vec second) {
  const __m512i packed = _mm512_packs_epi32(_mm512_cvtps_epi32(first), _mm512_cvtps_epi32(second));
  const __m512i order = _mm512_setr_epi64(0, 2, 4, 6, 1, 3, 5, 7);
  return _mm512_castsi512_ps(_mm512_permutexvar_epi64(order, packed));
}
inline Vec from_int32(Vec integers) { return _mm512_cvtepi32_ps(_mm512_castps_si512(integers)); }

inline void add_int16_products(Vec& sums, Vec a, Vec b) {
#ifdef __AVX512VNNI__
  asm("vpdpwssd %2, %1, %0" : "+v"(sums) : "v"(a), "v"(b));
#else
  Vec products;
  asm("vpmaddwd %3, %2, %1\n\tvpaddd %1, %0, %0" : "+v"(sums), "=&v"(products) : "v"(a), "v"(b));
#endif
}
