// What the generated kernels use (replay/fuse.py). A block works on one token.

#include "common.cuh"

#define EACH_ELEMENT(i, size) \
  ROLLED for (u32 i = blockIdx.x * THREADS + threadIdx.x; i < size; i += gridDim.x * THREADS)

// A norm's weights were last read a whole pass ago, so no cache has them any more.
template <int SIZE, class V>
DEVICE void prefetch_constant(const V* array) {
  u32 i = threadIdx.x * (128 / sizeof(V));
  if (blockIdx.y == 0 && i < SIZE) prefetch_line(array + i);
}

template <class V>
DEVICE V larger(V a, V b) { return a != a || a > b ? a : b; }

template <class V>
DEVICE V smaller(V a, V b) { return a != a || a < b ? a : b; }

// An index from the data, which may count from the end. Garbage must not leave the array.
DEVICE u32 within(int index, int size) { return min(max(index < 0 ? index + size : index, 0), size - 1); }

struct Sum {
  static constexpr float NOTHING = 0;
  static DEVICE float of(float a, float b) { return a + b; }
};

struct Max {
  static constexpr float NOTHING = -3.4028235e38f;
  static DEVICE float of(float a, float b) { return larger(a, b); }
};

// results[group] = term(group, 0) combined with all up to term(group, COUNT - 1), in a fixed order.
template <class Op, int COUNT, int GROUPS, class Term>
DEVICE void reduce(float (&results)[GROUPS], Term term) {
  constexpr int WARPS = THREADS / 32;
  constexpr int TEAM = GROUPS > 2 || COUNT <= 128 ? 32 : THREADS;  // the threads for one group
  __shared__ float parts[GROUPS * TEAM / 32];
  _Pragma("unroll 2") for (u32 group = threadIdx.x / TEAM; group < GROUPS; group += THREADS / TEAM) {
    float value = Op::NOTHING;
    _Pragma("unroll 8") for (u32 base = 0; base < COUNT; base += TEAM) {
      u32 i = base + threadIdx.x % TEAM;
      if (COUNT % TEAM == 0 || i < COUNT) value = Op::of(value, term(group, i));
    }
    UNROLL for (int d = 16; d; d /= 2) value = Op::of(value, __shfl_xor_sync(ALL_LANES, value, d));
    if (threadIdx.x % 32) continue;
    if constexpr (TEAM == 32) results[group] = value;
    else parts[group * WARPS + threadIdx.x / 32] = value;
  }
  __syncthreads();
  if constexpr (TEAM > 32) {
    if (threadIdx.x < GROUPS) {
      float value = Op::NOTHING;
      UNROLL for (int w = 0; w < WARPS; w++) value = Op::of(value, parts[threadIdx.x * WARPS + w]);
      results[threadIdx.x] = value;
    }
    __syncthreads();
  }
}

// A stable sort of each group of COUNT keys. Each finds its rank by counting, as routers are small.
template <int COUNT, int SIZE, class Key>
DEVICE void arg_sort(u32 (&order)[SIZE], Key key) {
  __shared__ u32 keys[SIZE];
  for (u32 i = threadIdx.x; i < SIZE; i += THREADS) keys[i] = sortable(key(i / COUNT, i % COUNT));
  __syncthreads();
  for (u32 i = threadIdx.x; i < SIZE; i += THREADS) {
    u32 first = i / COUNT * COUNT, rank = 0, own = keys[i];
    _Pragma("unroll 16") for (u32 j = first; j < first + COUNT; j++) {
      rank += keys[j] < own || (keys[j] == own && j < i);
    }
    order[first + rank] = i - first;
  }
  __syncthreads();
}
