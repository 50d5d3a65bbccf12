// From one query's dot products to the weights of its keys.
#pragma once

#include <cmath>

#include "activations.h"
#include "attention.h"

// Keys beyond the table's reach get the bias at its nearer end.
inline void add_position_bias(const Heads& heads, Size head, Size position, Range keys,
                              float* scores) {
  const float* by_distance = heads.bias + head * (2 * heads.reach + 1) + heads.reach;
  const Size near = std::clamp(position - heads.reach, keys.first, keys.end);
  const Size far = std::clamp(position + heads.reach, keys.first, keys.end);
  const float before = by_distance[-heads.reach], after = by_distance[heads.reach];
  for (Size key = keys.first; key < near; key++) scores[key] += before;
  for (Size key = near; key < far; key++) scores[key] += by_distance[key - position];
  for (Size key = far; key < keys.end; key++) scores[key] += after;
}

// Replaces the scores of the keys that a query sees with their weights. Returns the factor that
// makes those sum to 1, which is cheaper to apply to the output.
inline float softmax(const Segment& segment, Size query, Size head, float* scores) {
  const Range keys = segment.visible_keys(query);
  if (segment.heads.bias) {
    add_position_bias(segment.heads, head, segment.position(query), keys, scores);
  }

  Vec largest = broadcast(-INFINITY);
  for (Size key = keys.first; key < keys.end; key += LANES) {
    const Mask mask = first_lanes(keys.end - key);
    largest = max(largest, select(mask, load(scores + key, mask), largest));
  }
  largest = broadcast(max_of_lanes(largest));

  Vec total = broadcast(0);
  for (Size key = keys.first; key < keys.end; key += LANES) {
    const Mask mask = first_lanes(keys.end - key);
    const Vec weights = select(mask, exp(load(scores + key, mask) - largest), broadcast(0));
    store(scores + key, weights, keys.end - key);
    total += weights;
  }
  return 1 / sum_of_lanes(total);
}
