// Hopper's asynchronous matrix product and bulk copy (sm_90a).

#include "fragments.cuh"

constexpr int TILE_BYTES = 64 * 64 * 2;

// Starts `c (+)= a . b^T` for a warpgroup's 64 rows, where `b` is 16 columns of a 64-row tile.
DEVICE void wgmma(float (*c)[4], const uint4& a, u32 tile, int step, bool accumulate) {
  // Groups of eight rows are 1024 bytes apart, and rows are swizzled over 128 bytes.
  u64 b = u64(0x40000040) << 32 | (0x10000 + (tile >> 4) + 2 * step);
#define FOUR(i) "+f"(c[i][0]), "+f"(c[i][1]), "+f"(c[i][2]), "+f"(c[i][3])
#define WGMMA(type)                                                                       \
  asm volatile("{ .reg .pred p; setp.ne.b32 p, %37, 0;"                                   \
               "wgmma.mma_async.sync.aligned.m64n64k16.f32." type "." type                \
               " {%0,%1,%2,%3,%4,%5,%6,%7,%8,%9,%10,%11,%12,%13,%14,%15,"                 \
               "%16,%17,%18,%19,%20,%21,%22,%23,%24,%25,%26,%27,%28,%29,%30,%31},"        \
               "{%32,%33,%34,%35}, %36, p, 1, 1, 0; }"                                    \
               : FOUR(0), FOUR(1), FOUR(2), FOUR(3), FOUR(4), FOUR(5), FOUR(6), FOUR(7)   \
               : "r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w), "l"(b), "r"(int(accumulate)))
  if constexpr (BF16) WGMMA("bf16"); else WGMMA("f16");
}

DEVICE void begin_products() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }

DEVICE void commit_products() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }

template <int RUNNING>
DEVICE void await_products() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(RUNNING) : "memory");
}

// The compiler does not know that a product goes on after its instruction. This keeps it from
// moving arithmetic on the registers across a fence or a wait.
template <int TILES>
DEVICE void pin(float (&c)[TILES][4]) {
  UNROLL for (int i = 0; i < TILES; i++) asm volatile("" : FOUR(i)::"memory");
}

template <int STEPS>
DEVICE void pin(uint4 (&a)[STEPS]) {
  UNROLL for (int i = 0; i < STEPS; i++) {
    asm volatile("" : "+r"(a[i].x), "+r"(a[i].y), "+r"(a[i].z), "+r"(a[i].w)::"memory");
  }
}

DEVICE void create_barrier(u32 barrier) {
  asm volatile("mbarrier.init.shared::cta.b64 [%0], 1;" ::"r"(barrier) : "memory");
  asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
}

DEVICE void expect_bytes(u32 barrier, int bytes) {
  asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(barrier), "r"(bytes)
               : "memory");
}

DEVICE void bulk_copy(u32 to, const void* from, int bytes, u32 barrier) {
  asm volatile(
      "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];" ::
          "r"(to), "l"(from), "r"(bytes), "r"(barrier)
      : "memory");
}

DEVICE void await_bytes(u32 barrier, int phase) {
  asm volatile(
      "{ .reg .pred p; AGAIN: mbarrier.try_wait.parity.shared::cta.b64 p, [%0], %1;"
      "@!p bra AGAIN; }" ::"r"(barrier), "r"(phase)
      : "memory");
}
