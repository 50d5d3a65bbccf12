// The vector type and its operations. The library is compiled once for each instruction set, and
// only the two headers included here know which.
#pragma once

// GCC 12 reports the vectors that its own header leaves undefined on purpose.
#pragma GCC diagnostic push
#pragma GCC diagnostic ignored "-Wuninitialized"
#ifndef __clang__
#pragma GCC diagnostic ignored "-Wmaybe-uninitialized"
#endif
#include <immintrin.h>
#pragma GCC diagnostic pop

#include <algorithm>
#include <cstdint>
#include <vector>

using Size = std::int64_t;

#define EXPORT extern "C" __attribute__((visibility("default")))

#ifdef __AVX512F__
#include "simd_avx512.h"
#else
#include "simd_avx2.h"
#endif

constexpr Size CACHE_LINE_BYTES = 64;
// One pass over fewer rows than this takes less time than waking the other threads.
constexpr Size PARALLEL_ROWS = 8;

constexpr Size divide_up(Size count, Size unit) { return (count + unit - 1) / unit; }

// Lanes from `count` on are zero, and their memory is not read.
inline Vec load(const float* from, Size count) {
  return count >= LANES ? load(from) : load(from, first_lanes(count));
}

inline void store(float* to, Vec values, Size count) {
  if (count >= LANES) {
    store(to, values);
  } else {
    store(to, values, first_lanes(count));
  }
}

inline void prefetch(const float* from, Size count) {
  constexpr Size FLOATS_PER_LINE = CACHE_LINE_BYTES / sizeof(float);
  for (Size i = 0; i < count; i += FLOATS_PER_LINE) __builtin_prefetch(from + i);
}

// Working memory that keeps its largest size, so that calls seldom allocate.
class Scratch {
 public:
  Vec* vectors(Size count) {
    if (count > static_cast<Size>(blocks_.size())) blocks_.resize(count);
    return reinterpret_cast<Vec*>(blocks_.data());
  }

  float* floats(Size count) { return reinterpret_cast<float*>(vectors(divide_up(count, LANES))); }

 private:
  struct alignas(sizeof(Vec)) Block {
    float lanes[LANES];
  };
  std::vector<Block> blocks_;
};
