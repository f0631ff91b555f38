// Many copies of one size. `jobs` is that size, then a source and a target address for each.

#include "common.cuh"

template <class Word>
DEVICE void copy(u64 source, u64 target, int bytes) {
  const Word* __restrict__ from = (const Word*)source;
  Word* __restrict__ to = (Word*)target;
  int words = bytes / sizeof(Word), stride = gridDim.y * blockDim.x;
  for (int i = blockIdx.y * blockDim.x + threadIdx.x; i < words; i += stride) to[i] = from[i];
}

KERNEL(const u64* jobs, After, Token) {
  u64 bytes = jobs[0], source = jobs[1 + 2 * blockIdx.x], target = jobs[2 + 2 * blockIdx.x];
  if ((bytes | source | target) % 16 == 0) {
    copy<uint4>(source, target, bytes);
  } else {
    copy<u32>(source, target, bytes);
  }
}
