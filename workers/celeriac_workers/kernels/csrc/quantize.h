// Rounds a row of inputs to int16.
#pragma once

#include <cmath>

#ifdef __AMX_INT8__
#include "int16_amx.h"
#else
#include "int16_vectors.h"
#endif

// Like `pack_row`. Returns the value of one integer step.
//
// A dot product is at most the product of two norms. Weights and inputs are each scaled to a norm
// of at most `max_norm`, whose square fits in 32 bits, so no sum can overflow.
inline float pack_row_as_int16(const float* from, Size width, Size depth, float max_norm, Vec* row) {
  constexpr float SMALLEST_STEP = 1e-30f;  // For a row of zeros.

  Vec largest = broadcast(0), squares = broadcast(0);
  for (Size i = 0; i < width; i += LANES) {
    const Vec values = load(from + i, width - i);
    largest = max(largest, abs(values));
    squares = fma(values, values, squares);
  }
  // The norm comes first, so that a NaN reaches the outputs.
  const float step = std::max({std::sqrt(sum_of_lanes(squares)) / max_norm,
                               max_of_lanes(largest) / INT16_MAX, SMALLEST_STEP});

  const float inverse = 1 / step;
  const auto rounded = [&](Size vector) {
    const Size first = 2 * vector * LANES, second = first + LANES;
    return to_int16(load(from + first, width - first) * inverse,
                    load(from + second, width - second) * inverse);
  };
  for (Size i = 0; i < depth; i += 2) {
    store_pair(rounded(i), rounded(i + 1), row + i * INT16_TILE_ROWS);
  }
  return step;
}
