// A block packs one head of one layer of a page, and a thread one group of 64 values.
// The bytes are those that codec.py gives. `jobs` is laid out as for move.cu.

#include "layout.cuh"

// Past `last`, the group repeats that value, which leaves its range as it is.
DEVICE void quantize(const T* from, int stride, int last, Packed to, int group) {
  float x[PAGE];
  UNROLL for (int i = 0; i < PAGE; i++) x[i] = float(from[min(i, last) * stride]);
  float low = x[0], high = x[0];
  UNROLL for (int i = 1; i < PAGE; i++) low = fminf(low, x[i]), high = fmaxf(high, x[i]);
  T scale = T((high - low) / TOP_CODE);
  to.scales[group] = scale;
  to.biases[group] = T(low);
  float step = float(scale) > 0 ? float(scale) : 1;
  UNROLL for (int w = 0; w < GROUP_WORDS; w++) {
    u32 word = 0;
    UNROLL for (int i = 0; i < PER_WORD; i++) {
      word |= min(__float2uint_rn((x[w * PER_WORD + i] - low) / step), TOP_CODE) << (i * BITS);
    }
    to.codes[group * GROUP_WORDS + w] = word;
  }
}

KERNEL(const u64* jobs, After, Token) {
  const u64* job = jobs + 1 + 2 * blockIdx.x;
  const void *source = (const void*)job[0], *target = (const void*)job[1];
  int head = blockIdx.y;
  for (int channel = threadIdx.x; channel < KEY_DIM; channel += blockDim.x) {
    const T* from = exact_keys(source, head) + channel;
    quantize(from, KEY_DIM, PAGE - 1, packed_keys(target, head), channel);
  }
  if (LATENT) return;
  for (int group = threadIdx.x; group < PAGE * VALUE_GROUPS; group += blockDim.x) {
    int token = group / VALUE_GROUPS, channel = group % VALUE_GROUPS * PAGE;
    int last = VALUE_DIM % PAGE ? VALUE_DIM - 1 - channel : PAGE - 1;
    const T* from = exact_values(source, head) + token * VALUE_DIM + channel;
    quantize(from, 1, last, packed_values(target, head), group);
  }
}
