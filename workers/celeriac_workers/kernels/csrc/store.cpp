// Writes new tokens' keys and values to the cache, after rotary position embedding if there is one.
#include <cstring>

#include "cache.h"

namespace {

// Feature i of a head's first half and feature i of its second half are a point, which turns.
void rotate(float* head, Size head_size, const float* cosines, const float* sines) {
  const Size half = head_size / 2;
  for (Size i = 0; i < half; i += LANES) {
    const Size left = half - i;
    const Vec x = load(head + i, left), y = load(head + half + i, left);
    const Vec cosine = load(cosines + i, left), sine = load(sines + i, left);
    store(head + i, x * cosine - y * sine, left);
    store(head + half + i, y * cosine + x * sine, left);
  }
}

}  // namespace

EXPORT bool store_in_cache(float* projected, Size rows, Size query_heads, const float* rotation,
                           const KeysAndValues& cache, const Size* slots) {
  if (!cache.has_slots(slots, rows)) return false;
  const Size size = cache.head_size;

#pragma omp parallel for if (rows >= PARALLEL_ROWS)
  for (Size row = 0; row < rows; row++) {
    float* queries = projected + row * (query_heads + 2 * cache.heads) * size;
    for (Size head = 0; rotation && head < query_heads + cache.heads; head++) {
      rotate(queries + head * size, size, rotation + row * size, rotation + row * size + size / 2);
    }
    const float* keys = queries + query_heads * size;
    const float* values = keys + cache.heads * size;
    for (Size head = 0; head < cache.heads; head++) {
      std::memcpy(cache.key(head, slots[row]), keys + head * size, size * sizeof(float));
      std::memcpy(cache.value(head, slots[row]), values + head * size, size * sizeof(float));
    }
  }
  return true;
}
