// int16 products in vector registers, for a CPU with no matrix unit.
#pragma once

#include "tile.h"

// Whether weights and inputs hold their high and low bytes apart.
constexpr bool SPLITS_BYTES = false;
constexpr Size INT16_TILE_ROWS = TILE_ROWS;

// A thread holds one while it multiplies. Vector registers need no setting up.
struct Int16Unit {};

// Writes two consecutive vectors of int16 to a row of a tile.
inline void store_pair(Vec first, Vec second, Vec* to) {
  to[0] = first;
  to[INT16_TILE_ROWS] = second;
}

// Like `multiply`. `depth` is even.
inline void multiply_int16(Size count, const Vec* rows, const Vec* panel, Size depth,
                           Prefetch ahead, Vec (*out)[PANEL_VECTORS]) {
  multiply<Format::INT16>(count, rows, panel, depth, ahead, out);
}
