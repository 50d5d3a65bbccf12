// A linear layer, fused with what surrounds it:
//
//   out = norm_after(residual + activation(norm_before(in) · weight + bias))
#pragma once

#include "activations.h"
#include "norm.h"

// Mirrored in library.py. cpu_linear.py lays out the arrays, and pads them to whole panels.
struct Linear {
  const Vec* panels;
  const float* bias;
  const float* steps;  // The value of one integer step, by column. Null for float32.
  Size inputs, outputs;
  Size depth;  // The vectors that one packed row of inputs takes.
  Activation activation;
  Norm norm_before, norm_after;
  float max_norm;  // See quantize.h.
  bool is_gated;   // A panel's first vector holds gates, and its second what they multiply.
};

// Both matrices are contiguous. With `adds`, `out` holds the residual.
EXPORT void linear(const Linear& layer, const float* in, Size rows, bool adds, float* out);
