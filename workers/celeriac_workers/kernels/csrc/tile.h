// The inner loop of every matrix product: a few rows times a panel of columns, summed in registers.
//
// Both operands are laid out in the order in which they are read. A word is 32 bits: one float, or
// two int16 that are neighbours along the summed dimension.
//
//   rows   [depth][TILE_ROWS] vectors, each with LANES consecutive words of one row
//   panel  [depth * LANES][PANEL_VECTORS] vectors, each with one word of LANES columns
#pragma once

#include "simd.h"

constexpr Size PANEL_VECTORS = 2;
constexpr Size PANEL_COLUMNS = PANEL_VECTORS * LANES;

using TileSums = Vec[TILE_ROWS][PANEL_VECTORS];

enum class Format { FLOAT32, INT16 };

// Memory that a later tile will need, which this one fetches `stride` bytes at a time as it goes.
struct Prefetch {
  const void* from;
  Size stride;
};

template <Format FORMAT, Size ROWS>
void multiply_rows(const Vec* rows, const Vec* panel, Size depth, Prefetch ahead,
                   Vec (*out)[PANEL_VECTORS]) {
  Vec sums[ROWS][PANEL_VECTORS] = {};
  const char* fetched = static_cast<const char*>(ahead.from);
  for (Size block = 0; block < depth; block++) {
    const float* words = reinterpret_cast<const float*>(rows + block * TILE_ROWS);
#pragma GCC unroll 2
    for (Size word = 0; word < LANES; word++, panel += PANEL_VECTORS, fetched += ahead.stride) {
      _mm_prefetch(fetched, _MM_HINT_T1);
      const Vec columns[PANEL_VECTORS] = {panel[0], panel[1]};
#pragma GCC unroll 16
      for (Size row = 0; row < ROWS; row++) {
        const Vec input = broadcast(words[row * LANES + word]);
#pragma GCC unroll 2
        for (Size v = 0; v < PANEL_VECTORS; v++) {
          if constexpr (FORMAT == Format::INT16) {
            add_int16_products(sums[row][v], input, columns[v]);
          } else {
            sums[row][v] = fma(input, columns[v], sums[row][v]);
          }
        }
      }
    }
  }
#pragma GCC unroll 16
  for (Size row = 0; row < ROWS; row++) {
#pragma GCC unroll 2
    for (Size v = 0; v < PANEL_VECTORS; v++) {
      out[row][v] = FORMAT == Format::INT16 ? from_int32(sums[row][v]) : sums[row][v];
    }
  }
}

// The sums stay in registers only if the compiler knows their number, so each count has its code.
template <Format FORMAT, Size MOST = TILE_ROWS>
void multiply(Size count, const Vec* rows, const Vec* panel, Size depth, Prefetch ahead,
              Vec (*out)[PANEL_VECTORS]) {
  if constexpr (MOST > 1) {
    if (count < MOST) return multiply<FORMAT, MOST - 1>(count, rows, panel, depth, ahead, out);
  }
  multiply_rows<FORMAT, MOST>(rows, panel, depth, ahead, out);
}

// Copies `width` floats to one row of a tile, and fills the rest of its `depth` with zeros.
inline void pack_row(const float* from, Size width, Size depth, Vec* row) {
  for (Size i = 0; i < depth; i++) row[i * TILE_ROWS] = load(from + i * LANES, width - i * LANES);
}
