// As much of CUDA C++ as our kernels use, for the host. Each thread of a block is a fiber (x86-64).
// emulator.py turns each `asm` statement into a call of the function in `ptx` with its name.
#include <stdint.h>
#include <string.h>
#include <math.h>

namespace emu {
struct Index { unsigned x, y, z; };
struct Lane { unsigned words[8]; };
extern Index thread, block, block_size, grid_size;
extern unsigned char dynamic[];
const Lane* exchange(Lane own);  // returns each lane's, once all of the warp have come
int barrier(int vote);           // returns the sum of the block's votes
void run(void (*kernel)(const int64_t*), const int64_t* arguments, const unsigned* sizes);

template <class T> T from_word(int64_t word) { T x; memcpy(&x, &word, sizeof x); return x; }
template <class V> V shuffle(V x, unsigned lane) {
  Lane own = {};
  memcpy(&own, &x, sizeof x), memcpy(&x, exchange(own) + lane, sizeof x);
  return x;
}
}  // namespace emu

#define __device__
#define __global__
#define __forceinline__ inline
#define __shared__ static
#define __launch_bounds__(...)
#define __align__(n) __attribute__((aligned(n)))
#define threadIdx emu::thread
#define blockIdx emu::block
#define blockDim emu::block_size
#define gridDim emu::grid_size

struct alignas(8) uint2 { unsigned x, y; };
struct alignas(8) int2 { int x, y; };
struct alignas(8) float2 { float x, y; };
struct alignas(16) uint4 { unsigned x, y, z, w; };
struct alignas(16) int4 { int x, y, z, w; };
struct alignas(16) float4 { float x, y, z, w; };

template <class A, class B> auto min(A a, B b) { return a < b ? a : b; }
template <class A, class B> auto max(A a, B b) { return a > b ? a : b; }
template <class V> V __ldg(const V* at) { return *at; }
template <class V, class W> V atomicAdd(V* at, W x) { V old = *at; *at += x; return old; }
inline unsigned __float_as_uint(float x) { return __builtin_bit_cast(unsigned, x); }
inline float __uint_as_float(unsigned x) { return __builtin_bit_cast(float, x); }
inline float __int_as_float(unsigned x) { return __uint_as_float(x); }
inline unsigned __float2uint_rn(float x) { return x > 0 ? unsigned(rintf(x)) : 0; }
inline float rsqrtf(float x) { return 1 / sqrtf(x); }
inline unsigned __byte_perm(unsigned a, unsigned b, unsigned picks) {
  uint64_t all = uint64_t(b) << 32 | a, out = 0;
  for (int i = 0; i < 4; i++) out |= (all >> 8 * (picks >> 4 * i & 7) & 255) << 8 * i;
  return out;
}
inline unsigned __cvta_generic_to_shared(const void* at) { return (const unsigned char*)at - emu::dynamic; }
inline void __syncthreads() { emu::barrier(0); }
inline int __syncthreads_count(bool vote) { return emu::barrier(vote); }
inline bool __syncthreads_or(bool vote) { return emu::barrier(vote); }
inline void __syncwarp() { emu::exchange({}); }
template <class V> V __shfl_xor_sync(unsigned, V x, int mask) { return emu::shuffle(x, threadIdx.x % 32 ^ mask); }
template <class V> V __shfl_sync(unsigned, V x, int lane) { return emu::shuffle(x, lane); }
template <class V> V __shfl_up_sync(unsigned, V x, int by) {
  int lane = threadIdx.x % 32;
  return emu::shuffle(x, lane >= by ? lane - by : lane);
}
inline bool __any_sync(unsigned, bool vote) {
  const emu::Lane* lanes = emu::exchange({vote});
  for (int i = 0; i < 32; i++) vote |= lanes[i].words[0];
  return vote;
}

namespace ptx {
template <bool BF16> float widen(unsigned pair, int high) {
  uint16_t bits = pair >> 16 * high;
  return BF16 ? __uint_as_float(unsigned(bits) << 16) : float(__builtin_bit_cast(_Float16, bits));
}
template <bool BF16> unsigned narrow(float x) {
  unsigned all = __float_as_uint(x);
  if (BF16) return x != x ? 0x7fff : (all + 0x7fff + (all >> 16 & 1)) >> 16;
  return __builtin_bit_cast(uint16_t, _Float16(x));
}
template <bool BF16> void fma(unsigned& d, unsigned a, unsigned b, unsigned c) {
  auto one = [&](int i) { return narrow<BF16>(fmaf(widen<BF16>(a, i), widen<BF16>(b, i), widen<BF16>(c, i))); };
  d = one(0) | one(1) << 16;
}
template <bool BF16> void mma(float& c0, float& c1, float& c2, float& c3, unsigned a0, unsigned a1,
                              unsigned a2, unsigned a3, unsigned b0, unsigned b1) {
  const emu::Lane* lanes = emu::exchange({a0, a1, a2, a3, b0, b1});
  float* sums[] = {&c0, &c1, &c2, &c3};
  int g = threadIdx.x % 32 / 4, t = threadIdx.x % 4;
  for (int e = 0; e < 4; e++) {
    for (int k = 0; k < 16; k++) {
      unsigned a = lanes[4 * g + k % 8 / 2].words[e / 2 + k / 8 * 2];
      unsigned b = lanes[4 * (2 * t + e % 2) + k % 8 / 2].words[4 + k / 8];
      *sums[e] += widen<BF16>(a, k % 2) * widen<BF16>(b, k % 2);
    }
  }
}
inline void cvt_rn_f16_f32(uint16_t& d, float x) { d = narrow<false>(x); }
inline void cvt_f32_f16(float& d, uint16_t x) { d = widen<false>(x, 0); }
inline void cvt_rn_bf16x2_f32(unsigned& d, float high, float low) { d = narrow<true>(low) | narrow<true>(high) << 16; }
inline void cvt_rn_f16x2_f32(unsigned& d, float high, float low) { d = narrow<false>(low) | narrow<false>(high) << 16; }
inline void fma_rn_bf16x2(unsigned& d, unsigned a, unsigned b, unsigned c) { fma<true>(d, a, b, c); }
inline void fma_rn_f16x2(unsigned& d, unsigned a, unsigned b, unsigned c) { fma<false>(d, a, b, c); }
inline void ex2_approx_ftz_f32(float& x) { x = exp2f(x); }
inline void lop3_b32(unsigned& d, unsigned a, unsigned b, unsigned c) { d = a & b | c; }  // 0xea
inline void prmt_b32(unsigned& d, unsigned a, unsigned b, unsigned picks) {
  d = __byte_perm(a, b, picks);
  for (int i = 0; i < 4; i++) {
    if (picks >> 4 * i & 8) d = d & ~(255u << 8 * i) | (d >> 8 * i + 7 & 1) * 255u << 8 * i;
  }
}
inline void prefetch_global_L2(const void*) {}
inline void cp_async_cg_shared_global(unsigned to, const void* from, int size) {
  size ? memcpy(emu::dynamic + to, from, 16) : memset(emu::dynamic + to, 0, 16);
}
inline void cp_async_ca_shared_global(unsigned to, const void* from, int size) {
  size ? memcpy(emu::dynamic + to, from, 4) : memset(emu::dynamic + to, 0, 4);
}
inline void cp_async_commit_group() {}
inline void cp_async_wait_group() {}
inline void ldmatrix_sync_aligned_m8n8_x4_trans_shared_b16(unsigned& m0, unsigned& m1, unsigned& m2,
                                                           unsigned& m3, unsigned row) {
  const emu::Lane* lanes = emu::exchange({row});
  unsigned* out[] = {&m0, &m1, &m2, &m3};
  int g = threadIdx.x % 32 / 4, t = threadIdx.x % 4;
  for (int m = 0; m < 4; m++) {
    auto at = [&](int r) { return ((const uint16_t*)(emu::dynamic + lanes[8 * m + r].words[0]))[g]; };
    *out[m] = at(2 * t) | unsigned(at(2 * t + 1)) << 16;
  }
}
inline void ldmatrix_sync_aligned_m8n8_x4_shared_b16(unsigned& m0, unsigned& m1, unsigned& m2,
                                                     unsigned& m3, unsigned row) {
  const emu::Lane* lanes = emu::exchange({row});
  unsigned* out[] = {&m0, &m1, &m2, &m3};
  int g = threadIdx.x % 32 / 4, t = threadIdx.x % 4;
  for (int m = 0; m < 4; m++) *out[m] = ((const unsigned*)(emu::dynamic + lanes[8 * m + g].words[0]))[t];
}
}  // namespace ptx

template <class... A> void unpack_and_call(void (*kernel)(A...), const int64_t* words) {
  int next = 0;
  struct Ordered {  // braces evaluate their items in order
    Ordered(void (*kernel)(A...), A... arguments) { kernel(arguments...); }
  };
  Ordered{kernel, emu::from_word<A>(words[next++])...};
}
