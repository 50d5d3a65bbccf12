// A row's result doesn't depend on the other rows, or on the number of threads.
#include "linear.h"

#include <unistd.h>

#include "quantize.h"
#include "tile.h"

namespace {

// Inputs go in blocks that stay in a core's second-level cache while every panel passes by.
constexpr Size LEAST_BLOCK_BYTES = 128 * 1024;
const Size BLOCK_BYTES = std::max<Size>(LEAST_BLOCK_BYTES, sysconf(_SC_LEVEL2_CACHE_SIZE) / 2);

Size tile_rows(const Linear& layer) { return layer.steps ? INT16_TILE_ROWS : TILE_ROWS; }
Size tile_vectors(const Linear& layer) { return tile_rows(layer) * layer.depth; }

// Some rows of a call, in tiles of nearly equal size: a tile of few rows wastes its loads.
struct Block {
  Size rows, tiles, rows_per_tile;
  Vec* packed;
  float* steps;  // The value of one integer step, by row.
};

Block pack_block(const Linear& layer, const float* in, Size rows) {
  static thread_local Scratch packed, steps;
  const Size tiles = divide_up(rows, tile_rows(layer));
  const Block block = {rows, tiles, divide_up(rows, tiles),
                       packed.vectors(tiles * tile_vectors(layer)), steps.floats(rows)};

#pragma omp parallel for if (rows >= PARALLEL_ROWS)
  for (Size row = 0; row < rows; row++) {
    const float* from = in + row * layer.inputs;
    if (layer.norm_before.weight) {
      static thread_local Scratch scratch;
      float* normalized = scratch.floats(layer.inputs);
      normalize(layer.norm_before, from, layer.inputs, normalized);
      from = normalized;
    }
    const Size tile = row / block.rows_per_tile;
    Vec* to = block.packed + tile * tile_vectors(layer) + row % block.rows_per_tile;
    if (layer.steps) {
      block.steps[row] = pack_row_as_int16(from, layer.inputs, layer.depth, layer.max_norm, to);
    } else {
      pack_row(from, layer.inputs, layer.depth, to);
    }
  }
  return block;
}

Size outputs_per_panel(const Linear& layer) { return layer.is_gated ? LANES : PANEL_COLUMNS; }

// Turns one row's sums for one panel into outputs.
template <Format FORMAT>
inline void finish_row(const Linear& layer, Size panel, const Vec* sums, float row_step,
                       bool adds, float* out) {
  Vec values[PANEL_VECTORS];
  for (Size v = 0; v < PANEL_VECTORS; v++) {
    const Size column = panel * PANEL_COLUMNS + v * LANES;
    const Vec bias = load(layer.bias + column);
    values[v] = FORMAT == Format::INT16 ? fma(sums[v] * row_step, load(layer.steps + column), bias)
                                        : sums[v] + bias;
  }

  const auto write = [&](Size column, Vec result) {
    const Size left = layer.outputs - column;
    store(out + column, adds ? result + load(out + column, left) : result, left);
  };
  const Size first = panel * outputs_per_panel(layer);
  if (layer.is_gated) {
    write(first, activate(layer.activation, values[0]) * values[1]);
  } else {
    write(first, activate(layer.activation, values[0]));
    write(first + LANES, activate(layer.activation, values[1]));
  }
}

template <Format FORMAT>
void multiply_panel(const Linear& layer, const Block& block, Size panel, bool adds, float* out) {
  const Size words = layer.depth * LANES, columns = outputs_per_panel(layer);
  const Vec* weights = layer.panels + panel * words * PANEL_VECTORS;
  // With few rows the time goes in reading weights, so a panel's tiles fetch the next between them.
  const char* next = reinterpret_cast<const char*>(weights + words * PANEL_VECTORS);
  const Size stride = divide_up(PANEL_VECTORS * sizeof(Vec), block.tiles);

  for (Size tile = 0; tile < block.tiles; tile++) {
    const Size first = tile * block.rows_per_tile;
    const Size count = std::min(block.rows_per_tile, block.rows - first);
    const Vec* rows = block.packed + tile * tile_vectors(layer);
    const Prefetch ahead = {next + tile * stride * words, stride};
    // The outputs lie a whole row apart, which the CPU's own prefetching doesn't follow.
    for (Size row = first; row < first + count; row++) {
      prefetch(out + row * layer.outputs + panel * columns, columns);
    }
    Vec sums[std::max(TILE_ROWS, INT16_TILE_ROWS)][PANEL_VECTORS];
    if constexpr (FORMAT == Format::INT16) {
      multiply_int16(count, rows, weights, layer.depth, ahead, sums);
    } else {
      multiply<FORMAT>(count, rows, weights, layer.depth, ahead, sums);
    }
    for (Size row = first; row < first + count; row++) {
      finish_row<FORMAT>(layer, panel, sums[row - first], block.steps[row], adds,
                         out + row * layer.outputs);
    }
  }
}

void multiply_block(const Linear& layer, const Block& block, bool adds, float* out) {
  const auto multiply =
      layer.steps ? multiply_panel<Format::INT16> : multiply_panel<Format::FLOAT32>;
  const Size panels = divide_up(layer.outputs, outputs_per_panel(layer));
#pragma omp parallel
  {
    [[maybe_unused]] const Int16Unit unit{};
#pragma omp for schedule(guided) nowait
    for (Size panel = 0; panel < panels; panel++) multiply(layer, block, panel, adds, out);
  }
}

void normalize_rows(const Norm& norm, float* matrix, Size rows, Size width) {
#pragma omp parallel for if (rows >= PARALLEL_ROWS)
  for (Size row = 0; row < rows; row++) {
    normalize(norm, matrix + row * width, width, matrix + row * width);
  }
}

}  // namespace

EXPORT void linear(const Linear& layer, const float* in, Size rows, bool adds, float* out) {
  const Size most_tiles = divide_up(BLOCK_BYTES, tile_vectors(layer) * sizeof(Vec));
  for (Size blocks_left = divide_up(rows, most_tiles * tile_rows(layer)); rows > 0; blocks_left--) {
    const Size tiles = divide_up(rows, blocks_left * tile_rows(layer));
    const Block block = pack_block(layer, in, std::min(rows, tiles * tile_rows(layer)));
    multiply_block(layer, block, adds, out);
    if (layer.norm_after.weight) normalize_rows(layer.norm_after, out, block.rows, layer.outputs);
    in += block.rows * layer.inputs;
    out += block.rows * layer.outputs;
    rows -= block.rows;
  }
}
