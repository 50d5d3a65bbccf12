// Attention for a decode step, whose time goes in reading the cache.
#include "softmax.h"

namespace {

constexpr Size KEYS_AT_ONCE = 4;
constexpr Size VALUE_VECTORS_AT_ONCE = 4;
// Slots are scattered, so the CPU can't guess the next one.
constexpr Size PREFETCHED_KEYS = 12;

inline void store_dot_products(const float* query, const float* const (&keys)[KEYS_AT_ONCE],
                               Size size, float scale, float* to) {
  Vec sums[KEYS_AT_ONCE] = {};
  for (Size i = 0; i < size; i += LANES) {
    const Vec features = load(query + i, size - i) * scale;
    for (Size k = 0; k < KEYS_AT_ONCE; k++) {
      sums[k] = fma(features, load(keys[k] + i, size - i), sums[k]);
    }
  }
  store_sums_of_lanes(to, sums);
}

// `scores` has a row for each query and each head of the group. Each key is read once for them all.
void score_keys(const Segment& segment, Size key_head, Size stride, float* scores) {
  const KeysAndValues& cache = segment.cache;
  const Size group = segment.group_size();
  const auto slot_of = [&](Size key) { return segment.slots[std::min(key, segment.key_count - 1)]; };

  for (Size key = segment.visible_keys(0).first; key < segment.key_count; key += KEYS_AT_ONCE) {
    const float* keys[KEYS_AT_ONCE];
    for (Size k = 0; k < KEYS_AT_ONCE; k++) {
      keys[k] = cache.key(key_head, slot_of(key + k));
      prefetch(cache.key(key_head, slot_of(key + k + PREFETCHED_KEYS)), cache.head_size);
      prefetch(cache.value(key_head, slot_of(key + k)), cache.head_size);
    }
    float* row = scores;
    for (Size query = 0; query < segment.query_count; query++) {
      for (Size head = key_head * group; head < (key_head + 1) * group; head++, row += stride) {
        store_dot_products(segment.query(query, head), keys, cache.head_size, segment.heads.scale,
                           row + key);
      }
    }
  }
}

void mix_values(const Segment& segment, Size key_head, Range keys, const float* weights,
                float factor, float* output) {
  const Size size = segment.cache.head_size;
  for (Size i = 0; i < size; i += VALUE_VECTORS_AT_ONCE * LANES) {
    Mask masks[VALUE_VECTORS_AT_ONCE];
    for (Size v = 0; v < VALUE_VECTORS_AT_ONCE; v++) masks[v] = first_lanes(size - i - v * LANES);

    Vec sums[VALUE_VECTORS_AT_ONCE] = {};
    for (Size key = keys.first; key < keys.end; key++) {
      const float* value = segment.cache.value(key_head, segment.slots[key]) + i;
      const Vec weight = broadcast(weights[key]);
      for (Size v = 0; v < VALUE_VECTORS_AT_ONCE; v++) {
        sums[v] = fma(weight, load(value + v * LANES, masks[v]), sums[v]);
      }
    }
    for (Size v = 0; v < VALUE_VECTORS_AT_ONCE; v++) {
      store(output + i + v * LANES, sums[v] * factor, size - i - v * LANES);
    }
  }
}

}  // namespace

void attend_in_place(const Segment& segment, Size key_head) {
  static thread_local Scratch scratch;
  const Size group = segment.group_size(), stride = segment.key_count + KEYS_AT_ONCE;
  float* row = scratch.floats(segment.query_count * group * stride);
  score_keys(segment, key_head, stride, row);

  for (Size query = 0; query < segment.query_count; query++) {
    for (Size head = key_head * group; head < (key_head + 1) * group; head++, row += stride) {
      const float factor = softmax(segment, query, head, row);
      mix_values(segment, key_head, segment.visible_keys(query), row, factor,
                 segment.output(query, head));
    }
  }
}
