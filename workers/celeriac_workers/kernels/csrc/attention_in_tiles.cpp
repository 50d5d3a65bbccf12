// Attention for an encoder or a prompt, whose time goes in two matrix products.
#include "softmax.h"
#include "tile.h"

namespace {

// Interleaving the two halves of a square, log2(LANES) times over, transposes it.
inline void transpose(Vec (&square)[LANES]) {
#pragma GCC unroll 4
  for (Size done = 1; done < LANES; done *= 2) {
    Vec next[LANES];
#pragma GCC unroll 8
    for (Size i = 0; i < LANES / 2; i++) {
      interleave(square[i], square[i + LANES / 2], next[2 * i], next[2 * i + 1]);
    }
#pragma GCC unroll 16
    for (Size i = 0; i < LANES; i++) square[i] = next[i];
  }
}

// One head's keys and values as panels, with zeros for padding.
class Panels {
 public:
  Panels(const Segment& segment, Size key_head)
      : feature_depth(divide_up(segment.cache.head_size, LANES)),
        feature_panels(divide_up(segment.cache.head_size, PANEL_COLUMNS)),
        padded_keys(divide_up(segment.key_count, PANEL_COLUMNS) * PANEL_COLUMNS) {
    static thread_local Scratch key_scratch, value_scratch;
    keys_ = key_scratch.vectors(padded_keys * feature_depth);
    values_ = value_scratch.vectors(padded_keys * feature_panels * PANEL_VECTORS);
    const Size first = segment.visible_keys(0).first / PANEL_COLUMNS * PANEL_COLUMNS;
    for (Size key = first; key < padded_keys; key += LANES) pack_keys(segment, key_head, key);
    for (Size key = first; key < padded_keys; key++) pack_value(segment, key_head, key);
  }

  // The panel whose columns include this key. Its words are features.
  Vec* keys(Size key) const {
    return keys_ + key / PANEL_COLUMNS * PANEL_COLUMNS * feature_depth;
  }
  // A panel whose columns are features, from the word of this key on.
  Vec* values(Size panel, Size key) const {
    return values_ + (panel * padded_keys + key) * PANEL_VECTORS;
  }

  const Size feature_depth, feature_panels, padded_keys;

 private:
  void pack_keys(const Segment& segment, Size key_head, Size first) {
    const Size size = segment.cache.head_size;
    Vec* column = keys(first) + first % PANEL_COLUMNS / LANES;
    for (Size i = 0; i < size; i += LANES) {
      Vec square[LANES];
      for (Size k = 0; k < LANES; k++) {
        square[k] = first + k < segment.key_count
                        ? load(segment.cache.key(key_head, segment.slots[first + k]) + i, size - i)
                        : broadcast(0);
      }
      transpose(square);
      for (Size f = 0; f < LANES; f++) {
        column[(i + f) * PANEL_VECTORS] = square[f] * segment.heads.scale;
      }
    }
  }

  void pack_value(const Segment& segment, Size key_head, Size key) {
    const bool is_real = key < segment.key_count;
    const float* value = segment.cache.value(key_head, segment.slots[is_real ? key : 0]);
    const Size size = is_real ? segment.cache.head_size : 0;
    for (Size v = 0; v < feature_panels * PANEL_VECTORS; v++) {
      values(v / PANEL_VECTORS, key)[v % PANEL_VECTORS] = load(value + v * LANES, size - v * LANES);
    }
  }

  Vec* keys_;
  Vec* values_;
};

// `scores` has a row of `padded_keys` for each query of the tile.
void score_tile(const Segment& segment, Size head, const Panels& panels, Range queries, Range keys,
                float* scores) {
  static thread_local Scratch scratch;
  Vec* rows = scratch.vectors(TILE_ROWS * panels.feature_depth);
  const Size count = queries.end - queries.first;
  for (Size row = 0; row < count; row++) {
    pack_row(segment.query(queries.first + row, head), segment.cache.head_size,
             panels.feature_depth, rows + row);
  }
  for (Size key = keys.first; key < keys.end; key += PANEL_COLUMNS) {
    TileSums sums;
    multiply<Format::FLOAT32>(count, rows, panels.keys(key), panels.feature_depth, {rows, 0}, sums);
    for (Size row = 0; row < count; row++) {
      float* to = scores + row * panels.padded_keys + key;
      for (Size v = 0; v < PANEL_VECTORS; v++) store(to + v * LANES, sums[row][v]);
    }
  }
}

void mix_tile(const Segment& segment, Size head, const Panels& panels, Range queries, Range keys,
              float* scores) {
  static thread_local Scratch scratch;
  const Size count = queries.end - queries.first, size = segment.cache.head_size;
  const Size depth = divide_up(keys.end - keys.first, LANES);
  Vec* rows = scratch.vectors(TILE_ROWS * depth);
  float factors[TILE_ROWS];
  for (Size row = 0; row < count; row++) {
    float* weights = scores + row * panels.padded_keys;
    const Range visible = segment.visible_keys(queries.first + row);
    factors[row] = softmax(segment, queries.first + row, head, weights);
    std::fill(weights + keys.first, weights + visible.first, 0.0f);
    pack_row(weights + keys.first, visible.end - keys.first, depth, rows + row);
  }
  for (Size panel = 0; panel < panels.feature_panels; panel++) {
    TileSums sums;
    multiply<Format::FLOAT32>(count, rows, panels.values(panel, keys.first), depth, {rows, 0}, sums);
    for (Size row = 0; row < count; row++) {
      for (Size v = 0; v < PANEL_VECTORS; v++) {
        const Size i = panel * PANEL_COLUMNS + v * LANES;
        store(segment.output(queries.first + row, head) + i, sums[row][v] * factors[row], size - i);
      }
    }
  }
}

}  // namespace

void attend_in_tiles(const Segment& segment, Size head) {
  static thread_local Scratch scratch;
  const Panels panels(segment, head / segment.group_size());
  float* scores = scratch.floats(TILE_ROWS * panels.padded_keys);

  for (Size first = 0; first < segment.query_count; first += TILE_ROWS) {
    const Range queries = {first, std::min(first + TILE_ROWS, segment.query_count)};
    // What any of these queries sees, from the start of a panel.
    const Range keys = {segment.visible_keys(first).first / PANEL_COLUMNS * PANEL_COLUMNS,
                        segment.visible_keys(queries.end - 1).end};
    score_tile(segment, head, panels, queries, keys, scores);
    mix_tile(segment, head, panels, queries, keys, scores);
  }
}
