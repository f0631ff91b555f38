// Dequantizes a span's pages into the tiles that prefill.cu and flash.cu read.
//
// A page of one head is KEY_DIM / 64 tiles of [tokens][channels], then VALUE_DIM / 64 tiles of
// [channels][tokens]. A tile's row is 128 bytes, in wgmma's swizzled order. A block does one such
// page, and a thread 8 by 8 values.

#include "fragments.cuh"

DEVICE void store(uint4* tile, int row, int chunk, uint4 value) {
  tile[row * 8 + (chunk ^ row % 8)] = value;
}

// Both kinds of codes run across the tile's rows: group `i` of the eight is column `i` of a chunk.
DEVICE void unpack(uint4* tile, int row, int chunk, Packed from, int first_group, int stride) {
  float x[8][8];
  UNROLL for (int i = 0; i < 8; i++) {
    UNROLL for (int j = 0; j < 8; j++) x[j][i] = from.at(first_group + i * stride, row + j);
  }
  UNROLL for (int j = 0; j < 8; j++) {
    const float* v = x[j];
    store(tile, row + j, chunk,
          {pair(v[0], v[1]), pair(v[2], v[3]), pair(v[4], v[5]), pair(v[6], v[7])});
  }
}

KERNEL(const int* table, const void* exact, const void* packed, uint4* tiles, After, Token) {
  Span span = *(const Span*)table;
  int head = blockIdx.y, tokens = span.start + span.count - blockIdx.x * PAGE;
  // A page past the last rounds the span up to whole steps. Like any unused token, it is zeros.
  int slot = blockIdx.x < span.pages ? table[4 + blockIdx.x] : -1;
  const void* page = find_page(exact, packed, slot);
  constexpr int KEY_TILES = KEY_DIM / 64, TILES = KEY_TILES + VALUE_GROUPS;

  for (u32 i = threadIdx.x; i < TILES * 64; i += blockDim.x) {
    int index = i / 64, row = i / 8 % 8 * 8, chunk = i % 8, group = index - KEY_TILES;
    uint4* tile = tiles + ((i64(head) * gridDim.x + blockIdx.x) * TILES + index) * 512;
    if (slot >= 0 && group < 0) {
      unpack(tile, row, chunk, packed_keys(page, head), index * 64 + chunk * 8, 1);
    } else if (slot >= 0) {
      int first_group = chunk * 8 * VALUE_GROUPS + group;
      unpack(tile, row, chunk, packed_values(page, head), first_group, VALUE_GROUPS);
    } else if (group < 0) {
      const T* from = exact_keys(page, head) + index * 64 + chunk * 8;
      uint4 x[8] = {};
      UNROLL for (int j = 0; j < 8; j++) {
        if (row + j < tokens) x[j] = *(const uint4*)(from + (row + j) * KEY_DIM);
      }
      UNROLL for (int j = 0; j < 8; j++) store(tile, row + j, chunk, x[j]);
    } else {
      const T* from = exact_values(page, head) + group * 64 + row;
      struct alignas(16) {
        u16 of[8];
      } x[8] = {};
      UNROLL for (int j = 0; j < 8; j++) {
        int token = chunk * 8 + j;
        if (token < tokens) *(uint4*)x[j].of = *(const uint4*)(from + token * VALUE_DIM);
      }
      UNROLL for (int j = 0; j < 8; j++) {
        auto both = [&](int t) { return x[t].of[j] | u32(x[t + 1].of[j]) << 16; };
        store(tile, row + j, chunk, {both(0), both(2), both(4), both(6)});
      }
    }
  }
}
