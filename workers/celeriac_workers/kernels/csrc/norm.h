// Layer norm and RMS norm of one row.
#pragma once

#include <cmath>

#include "simd.h"

struct Norm {
  const float* weight;  // Null if there is no norm.
  const float* bias;    // May be null.
  float epsilon;
  bool subtracts_mean;
};

// `to` may be `from`.
inline void normalize(const Norm& norm, const float* from, Size width, float* to) {
  Vec mean = broadcast(0);
  if (norm.subtracts_mean) {
    for (Size i = 0; i < width; i += LANES) mean += load(from + i, width - i);
    mean = broadcast(sum_of_lanes(mean) / width);
  }

  Vec squares = broadcast(0);
  for (Size i = 0; i < width; i += LANES) {
    Vec centred = load(from + i, width - i) - mean;
    if (width - i < LANES) centred = select(first_lanes(width - i), centred, broadcast(0));
    squares = fma(centred, centred, squares);
  }
  const float scale = 1 / std::sqrt(sum_of_lanes(squares) / width + norm.epsilon);

  for (Size i = 0; i < width; i += LANES) {
    const Size left = width - i;
    const Vec bias = norm.bias ? load(norm.bias + i, left) : broadcast(0);
    const Vec scaled = (load(from + i, left) - mean) * scale;
    store(to + i, fma(scaled, load(norm.weight + i, left), bias), left);
  }
}
