// Checks a call's segments, and shares them out between the threads and the two kernels.
#include "attention.h"

namespace {

// From this many queries on, laying the keys and values out anew pays for itself.
constexpr Size TILED_QUERIES = 10;

bool is_valid(const Segments& segments, Size rows, bool is_causal, const KeysAndValues& cache) {
  const Size *queries = segments.query_starts, *keys = segments.key_starts;
  if (queries[0] != 0 || queries[segments.count] > rows) return false;
  if (keys[0] != 0 || keys[segments.count] > segments.slot_count) return false;
  for (Size i = 0; i < segments.count; i++) {
    if (queries[i + 1] < queries[i] || keys[i + 1] < keys[i]) return false;
    const Size query_count = queries[i + 1] - queries[i];
    const Size keys_needed = is_causal ? query_count : std::min<Size>(query_count, 1);
    if (keys[i + 1] - keys[i] < keys_needed) return false;
  }
  return cache.has_slots(segments.slots, keys[segments.count]);
}

}  // namespace

EXPORT bool attend(const Heads& heads, const float* queries, Size rows, Size query_stride,
                   const KeysAndValues& cache, const Segments& segments, float* outputs) {
  if (!is_valid(segments, rows, heads.is_causal, cache)) return false;

  // Head by head, so that sequences with a common prefix find its keys in the CPU's cache.
#pragma omp parallel for collapse(2) schedule(guided)
  for (Size head = 0; head < heads.count; head++) {
    for (Size i = 0; i < segments.count; i++) {
      const Size row = segments.query_starts[i], key = segments.key_starts[i];
      const Segment segment = {heads,
                               cache,
                               queries + row * query_stride,
                               query_stride,
                               segments.query_starts[i + 1] - row,
                               segments.slots + key,
                               segments.key_starts[i + 1] - key,
                               outputs + row * heads.count * cache.head_size};
      if (segment.query_count >= TILED_QUERIES) {
        attend_in_tiles(segment, head);
      } else if (segment.query_count > 0 && head % segment.group_size() == 0) {
        attend_in_place(segment, head / segment.group_size());
      }
    }
  }
  return true;
}
