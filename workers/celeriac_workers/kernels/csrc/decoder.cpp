// All of a decoder's layers in one call. `Backend.decoder` in interface.py is the same loop.
#include "attention.h"
#include "linear.h"

// Mirrored in library.py, as is `Layer`. cpu_decoder.py has checked that the widths fit.
struct Attention {
  const Linear* project;  // Null for a layer that has no such attention.
  const Linear* output;
  Heads heads;
  bool rotates;
};

struct Layer {
  Attention own, cross;
  const Linear* expand;
  const Linear* contract;
};

// `hidden` is both the input and the output. `rotation` and `cross` may be null.
// Returns false, part of the way through, if the slots or the segments don't fit.
EXPORT bool decode(const Layer* layers, const KeysAndValues* caches, Size count, float* hidden,
                   Size rows, const Size* slots, const float* rotation, const Segments& own,
                   const Segments* cross) {
  static thread_local Scratch projection_scratch, mixed_scratch;
  const auto project = [&](const Linear& layer) {
    float* projected = projection_scratch.floats(rows * layer.outputs);
    linear(layer, hidden, rows, false, projected);
    return projected;
  };
  const auto add_attention = [&](const Attention& attention, const float* queries,
                                 const KeysAndValues& cache, const Segments& segments) {
    float* mixed = mixed_scratch.floats(rows * attention.output->inputs);
    const Size stride = attention.project->outputs;
    if (!attend(attention.heads, queries, rows, stride, cache, segments, mixed)) return false;
    linear(*attention.output, mixed, rows, true, hidden);
    return true;
  };

  for (Size i = 0; i < count; i++) {
    const Layer& layer = layers[i];
    float* projected = project(*layer.own.project);
    const float* angles = layer.own.rotates ? rotation : nullptr;
    if (!store_in_cache(projected, rows, layer.own.heads.count, angles, caches[i], slots) ||
        !add_attention(layer.own, projected, caches[i], own)) {
      return false;
    }
    if (layer.cross.project && cross &&
        !add_attention(layer.cross, project(*layer.cross.project), caches[i], *cross)) {
      return false;
    }
    linear(*layer.contract, project(*layer.expand), rows, true, hidden);
  }
  return true;
}
