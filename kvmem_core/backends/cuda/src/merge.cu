// Joins the splits of each context that paged.cu attended to, in a fixed order, and normalizes.
//
// It has the same blocks as that kernel. Those of one tile share out its rows, a warp to each.
// A launch of its own is quicker than leaving this to the last block that finishes.

#include "fragments.cuh"
#include "splits.cuh"

constexpr int BATCH = 24;                // splits whose loads are in flight together
constexpr int STRIDE = KV_HEADS * ROWS;  // from a row's partial to that of the next split

// Returns four channels of a row.
DEVICE float4 merge(const Partial* from, int splits, int channel, const T* sinks, int query_head) {
  int lane = threadIdx.x % 32;
  float peak = LOWEST, total = 0;
  float4 sums = {};
  ROLLED for (; splits > 0; splits -= BATCH, from += BATCH * STRIDE) {
    float2 own = {LOWEST, 0};  // the peak and the total of the lane's split
    if (lane < min(splits, BATCH)) own = *(const float2*)&from[lane * STRIDE].peak;
    float4 parts[BATCH] = {};
    UNROLL for (int s = 0; s < BATCH; s++) {
      if (s < splits) parts[s] = *(const float4*)(from[s * STRIDE].sums + channel);
    }
    float top = fmaxf(peak, own.x);
    UNROLL for (int d = 16; d; d /= 2) top = fmaxf(top, __shfl_xor_sync(ALL_LANES, top, d));
    float weight = power_of_two(own.x - top), decay = power_of_two(peak - top);
    peak = top;
    total = total * decay + own.y * weight;
    sums = {sums.x * decay, sums.y * decay, sums.z * decay, sums.w * decay};
    UNROLL for (int s = 0; s < BATCH; s++) {
      add_weighted(sums, parts[s], __shfl_sync(ALL_LANES, weight, s));
    }
  }
  UNROLL for (int d = 16; d; d /= 2) total += __shfl_xor_sync(ALL_LANES, total, d);
  float n = normalizer(peak, total, sinks, query_head);
  return {sums.x * n, sums.y * n, sums.z * n, sums.w * n};
}

KERNEL(const T* sinks, const int* table, const Partial* partials, After, T* out, int has_sinks) {
  const Item item = ((const Item*)table)[blockIdx.x / KV_HEADS];
  int warps = blockDim.x / 32, first = item.split * warps + threadIdx.x / 32;
  if (first >= item.rows) return;
  if (!has_sinks) sinks = nullptr;
  await_inputs();
  partials += (blockIdx.x - item.split * KV_HEADS) * ROWS;
  ROLLED for (int own = first; own < item.rows; own += item.splits * warps) {
    u32 row = item.first_row + own, query_head = blockIdx.x % KV_HEADS * GROUP + row % GROUP;
    T* to = out + (i64(item.span_row + row / GROUP) * KV_HEADS * GROUP + query_head) * VALUE_DIM;
    ROLLED for (int base = 0; base < VALUE_DIM; base += 128) {
      // Spare lanes repeat the last channels.
      int channel = min(base + int(threadIdx.x) % 32 * 4, VALUE_DIM - 4);
      float4 x = merge(partials + own, item.splits, channel, sinks, query_head);
      *(uint2*)(to + channel) = {pair(x.x, x.y), pair(x.z, x.w)};
    }
  }
}
