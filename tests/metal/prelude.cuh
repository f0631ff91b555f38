// What our Metal text needs in order to compile as CUDA. A simdgroup is a warp.
using uint = unsigned;
using ushort = unsigned short;
using int32_t = int;
using uint32_t = unsigned;

#define METAL_FUNC __device__ __forceinline__
#define threadgroup_barrier(flags) __syncthreads()
#define simdgroup_barrier(flags) __syncwarp()
#define simd_shuffle_xor(x, mask) __shfl_xor_sync(~0u, x, mask)
#define threadgroup_position_in_grid blockIdx
#define thread_index_in_simdgroup (threadIdx.x % 32)
#define simdgroup_index_in_threadgroup (threadIdx.x / 32)

struct bfloat16_t {
  ushort bits;
  bfloat16_t() = default;
  METAL_FUNC explicit bfloat16_t(float x) { asm("cvt.rn.bf16.f32 %0, %1;" : "=h"(bits) : "f"(x)); }
  METAL_FUNC explicit operator float() const { return __uint_as_float(uint(bits) << 16); }
};

struct float16_t {
  ushort bits;
  float16_t() = default;
  METAL_FUNC explicit float16_t(float x) { asm("cvt.rn.f16.f32 %0, %1;" : "=h"(bits) : "f"(x)); }
  METAL_FUNC explicit operator float() const {
    float x;
    asm("cvt.f32.f16 %0, %1;" : "=f"(x) : "h"(bits));
    return x;
  }
};

template <class T>
METAL_FUNC T as_type(uint bits) {
  return __uint_as_float(bits);
}

template <class T>
METAL_FUNC T as_type(ushort bits) {
  T x;
  x.bits = bits;
  return x;
}

namespace fast {
METAL_FUNC float exp(float x) { return __expf(x); }
}  // namespace fast

METAL_FUNC float simd_sum(float x) {
  for (int mask = 16; mask; mask /= 2) x += simd_shuffle_xor(x, mask);
  return x;
}

METAL_FUNC float simd_max(float x) {
  for (int mask = 16; mask; mask /= 2) x = fmaxf(x, simd_shuffle_xor(x, mask));
  return x;
}
