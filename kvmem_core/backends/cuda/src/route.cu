// Sorts pairs of a token and an expert by expert, and cuts each expert's into tiles of `size`.
// The order within an expert is arbitrary, and no result depends on it. Unused tiles are empty.

#include "common.cuh"

KERNEL(const u32* chosen, int* order, int4* tiles, int pairs, int size, int most_tiles) {
  __shared__ int counts[EXPERTS], tile_counts[EXPERTS], places[EXPERTS];
  int expert = threadIdx.x;
  auto expert_of = [&](int pair) { return min(chosen[pair], EXPERTS - 1u); };
  if (expert < EXPERTS) counts[expert] = 0;
  await_inputs();
  for (int i = threadIdx.x; i < most_tiles; i += blockDim.x) tiles[i] = {};
  __syncthreads();
  for (int i = threadIdx.x; i < pairs; i += blockDim.x) atomicAdd(counts + expert_of(i), 1);
  __syncthreads();
  if (expert < EXPERTS) tile_counts[expert] = (counts[expert] + size - 1) / size;
  __syncthreads();
  if (expert < EXPERTS && counts[expert]) {
    int first = 0, tile = 0;
    _Pragma("unroll 16") for (int other = 0; other < expert; other++) {
      first += counts[other], tile += tile_counts[other];
    }
    places[expert] = first;
    for (int done = 0; done < counts[expert]; done += size) {
      tiles[tile++] = {expert, first + done, min(size, counts[expert] - done), 0};
    }
  }
  __syncthreads();
  for (int i = threadIdx.x; i < pairs; i += blockDim.x) order[atomicAdd(places + expert_of(i), 1)] = i;
}
