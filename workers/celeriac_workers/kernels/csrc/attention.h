// Attention over sequences that lie end to end. interface.py describes `Heads` and `Segments`.
#pragma once

#include "cache.h"

// Mirrored in library.py, as is `Segments`.
struct Heads {
  Size count;
  Size window;        // A query sees at most this many keys, its own included. 0 for no limit.
  const float* bias;  // [count][2 * reach + 1], by the key's position less the query's. May be null.
  Size reach;
  float scale;
  bool is_causal;
};

struct Segments {
  const Size* query_starts;
  const Size* key_starts;
  const Size* slots;
  Size count, slot_count;
};

// A row of `queries` starts with a token's queries, head by head. `outputs` is contiguous.
// Returns false, having done nothing, if the segments don't fit the queries or the cache.
EXPORT bool attend(const Heads& heads, const float* queries, Size rows, Size query_stride,
                   const KeysAndValues& cache, const Segments& segments, float* outputs);

struct Range {
  Size first, end;
};

// One segment of a call. Its queries are numbered from 0, and so are its keys.
struct Segment {
  const Heads& heads;
  const KeysAndValues& cache;
  const float* queries;
  Size query_stride, query_count;
  const Size* slots;
  Size key_count;
  float* outputs;

  // How many query heads share a head of keys and values.
  Size group_size() const { return heads.count / cache.heads; }
  const float* query(Size index, Size head) const {
    return queries + index * query_stride + head * cache.head_size;
  }
  float* output(Size index, Size head) const {
    return outputs + (index * heads.count + head) * cache.head_size;
  }
  // The last query is at the position of the last key.
  Size position(Size index) const { return key_count - query_count + index; }
  Range visible_keys(Size index) const {
    if (!heads.is_causal) return {0, key_count};
    const Size end = position(index) + 1;
    return {heads.window ? std::max<Size>(0, end - heads.window) : 0, end};
  }
};

// For a few queries: reads each key and value where it is, for the query heads that share it.
void attend_in_place(const Segment& segment, Size key_head);

// For many queries: lays one head's keys and values out as panels, and multiplies tiles by them.
void attend_in_tiles(const Segment& segment, Size head);
