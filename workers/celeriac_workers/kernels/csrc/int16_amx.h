// int16 products on Intel's matrix unit (AMX), which multiplies only bytes.
//
// An int16 is 256 * high + low, with a signed high byte and an unsigned low one. So four products
// of bytes give exactly the sum that int16_vectors.h gives, which describes these functions.
//
// The layout is that of tile.h, but a word has four bytes. Of a pair of vectors, the first has the
// high bytes of 64 values, and the second their low bytes.
#pragma once

#include "tile.h"

constexpr bool SPLITS_BYTES = true;
constexpr Size INT16_TILE_ROWS = 16;

// The intrinsics paste these registers' numbers into assembly, so they can't be constants.
#define HIGH_SUMS 0
#define MIDDLE_SUMS 1
#define LOW_SUMS 2
#define HIGH_INPUTS 3
#define LOW_INPUTS 4
#define HIGH_WEIGHTS 5
#define LOW_WEIGHTS 6

// The registers' shapes belong to a thread, and torch may change them between calls.
class Int16Unit {
 public:
  Int16Unit() { _tile_loadconfig(&SHAPES); }
  ~Int16Unit() { _tile_release(); }

 private:
  struct alignas(64) Shapes {
    std::uint8_t palette, first_row, reserved[14];
    std::uint16_t row_bytes[16];
    std::uint8_t rows[16];
  };
  static constexpr Shapes SHAPES = {1, 0, {}, {64, 64, 64, 64, 64, 64, 64},
                                    {16, 16, 16, 16, 16, 16, 16}};
};

inline void store_pair(Vec first, Vec second, Vec* to) {
  const auto low_bytes = [](__m512i a, __m512i b) {
    const __m512i half = _mm512_castsi256_si512(_mm512_cvtepi16_epi8(a));
    return _mm512_castsi512_ps(_mm512_inserti64x4(half, _mm512_cvtepi16_epi8(b), 1));
  };
  const __m512i a = _mm512_castps_si512(first), b = _mm512_castps_si512(second);
  to[0] = low_bytes(_mm512_srli_epi16(a, 8), _mm512_srli_epi16(b, 8));
  to[INT16_TILE_ROWS] = low_bytes(a, b);
}

// Rows past `count` are multiplied too, since that takes no longer, and their sums are dropped.
inline void multiply_int16(Size count, const Vec* rows, const Vec* panel, Size depth,
                           Prefetch ahead, Vec (*out)[PANEL_VECTORS]) {
  constexpr Size ROW_STRIDE = sizeof(Vec), WORD_STRIDE = PANEL_VECTORS * sizeof(Vec);
  const char* fetched = static_cast<const char*>(ahead.from);
  const char* fetch_until = fetched;
  __m512i high[PANEL_VECTORS][INT16_TILE_ROWS], middle[PANEL_VECTORS][INT16_TILE_ROWS],
      low[PANEL_VECTORS][INT16_TILE_ROWS];

  for (Size v = 0; v < PANEL_VECTORS; v++) {
    _tile_zero(HIGH_SUMS);
    _tile_zero(MIDDLE_SUMS);
    _tile_zero(LOW_SUMS);
    for (Size block = 0; block < depth; block += 2) {
      const Vec* inputs = rows + block * INT16_TILE_ROWS;
      const Vec* weights = panel + block * LANES * PANEL_VECTORS + v;
      _tile_loadd(HIGH_INPUTS, inputs, ROW_STRIDE);
      _tile_stream_loadd(HIGH_WEIGHTS, weights, WORD_STRIDE);
      _tile_dpbssd(HIGH_SUMS, HIGH_INPUTS, HIGH_WEIGHTS);
      _tile_loadd(LOW_INPUTS, inputs + INT16_TILE_ROWS, ROW_STRIDE);
      _tile_dpbusd(MIDDLE_SUMS, LOW_INPUTS, HIGH_WEIGHTS);
      _tile_stream_loadd(LOW_WEIGHTS, weights + LANES * PANEL_VECTORS, WORD_STRIDE);
      _tile_dpbsud(MIDDLE_SUMS, HIGH_INPUTS, LOW_WEIGHTS);
      _tile_dpbuud(LOW_SUMS, LOW_INPUTS, LOW_WEIGHTS);

      fetch_until += LANES * ahead.stride;
      for (; fetched < fetch_until; fetched += CACHE_LINE_BYTES) _mm_prefetch(fetched, _MM_HINT_T1);
    }
    _tile_stored(HIGH_SUMS, high[v], ROW_STRIDE);
    _tile_stored(MIDDLE_SUMS, middle[v], ROW_STRIDE);
    _tile_stored(LOW_SUMS, low[v], ROW_STRIDE);
  }

  // The parts may wrap around, but their total fits.
  const auto carry = [](__m512i upper, __m512i lower) {
    return _mm512_add_epi32(_mm512_slli_epi32(upper, 8), lower);
  };
  for (Size row = 0; row < count; row++) {
    for (Size v = 0; v < PANEL_VECTORS; v++) {
      out[row][v] = _mm512_cvtepi32_ps(carry(carry(high[v][row], middle[v][row]), low[v][row]));
    }
  }
}
