// One layer's keys and values. Mirrored in library.py.
#pragma once

#include "simd.h"

struct KeysAndValues {
  float* keys;
  float* values;
  Size heads, slots, head_size;
  Size head_stride, slot_stride;  // In floats.

  float* key(Size head, Size slot) const { return keys + head * head_stride + slot * slot_stride; }
  float* value(Size head, Size slot) const { return key(head, slot) + (values - keys); }

  bool has_slots(const Size* wanted, Size count) const {
    bool has_all = true;
    for (Size i = 0; i < count; i++) has_all &= (0 <= wanted[i]) & (wanted[i] < slots);
    return has_all;
  }
};

// A row of `projected` has a token's queries, keys and values, head by head. Queries and keys are
// rotated in place. A row of `rotation`, which may be null, has cosines and then as many sines.
// Returns false, having done nothing, if a slot is outside the cache.
EXPORT bool store_in_cache(float* projected, Size rows, Size query_heads, const float* rotation,
                           const KeysAndValues& cache, const Size* slots);
