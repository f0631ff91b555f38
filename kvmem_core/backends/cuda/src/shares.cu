// Adds up, in a fixed order, the sums of the blocks of matmul.cu that shared a product's inputs.
//
// A thread takes four outputs of one token. As a launch of its own, this is quicker than having the
// last block to finish do it: that takes a fence, and leaves all the adding to one processor.

#include "weights.cuh"

KERNEL(const float4* partials, EACH(OUT) EACH(OUTPUTS) int shares, int block_rows, int quads) {
  int quad = blockIdx.x * blockDim.x + threadIdx.x, rest = 4 * quad;
  Result result = {};
#define FIND(n) result.find(rest, out##n, outputs##n, block_rows);
  EACH(FIND)
  await_inputs();
  if (quad >= quads) return;
  float4 parts[MOST_SHARES] = {}, sum = {};
  UNROLL for (int share = 0; share < MOST_SHARES; share++) {
    if (share < shares) parts[share] = partials[(share * gridDim.y + blockIdx.y) * quads + quad];
  }
  UNROLL for (int share = 0; share < MOST_SHARES; share++) add(sum, parts[share]);
  result.write(blockIdx.y, result.first, sum);
}
