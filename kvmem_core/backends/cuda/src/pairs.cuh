// Arithmetic on pairs of 16-bit numbers, each pair a u32 (sm_80 and later). Needs common.cuh.
//
// In a fragment of 16 rows by 8 columns, lane 4g + t holds columns 2t and 2t + 1 of row g
// (elements 0 and 1) and of row g + 8 (elements 2 and 3).

constexpr bool BF16 = SAME<T, BFloat16>;

constexpr u32 TWO_TO_96 = 0x6f806f80;  // in bfloat16

// `x & mask | more` in one instruction, which the compiler does not find for two constants.
DEVICE u32 masked_or(u32 x, u32 mask, u32 more) {
  u32 d;
  asm("lop3.b32 %0, %1, %2, %3, 0xea;" : "=r"(d) : "r"(x), "r"(mask), "r"(more));
  return d;
}

DEVICE u32 pair(float low, float high) {
  u32 both;
  if constexpr (BF16) {
    asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(both) : "f"(high), "f"(low));
  } else {
    asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(both) : "f"(high), "f"(low));
  }
  return both;
}

DEVICE void mma(float (&c)[4], uint4 a, u32 b0, u32 b1) {
#define MMA(type)                                                        \
  asm("mma.sync.aligned.m16n8k16.row.col.f32." type "." type ".f32 "     \
      "{%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};"            \
      : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])                   \
      : "r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w), "r"(b0), "r"(b1))
  if constexpr (BF16) MMA("bf16"); else MMA("f16");
}

DEVICE u32 fma_pair(u32 a, u32 b, u32 c) {
  u32 d;
  if constexpr (BF16) {
    asm("fma.rn.bf16x2 %0, %1, %2, %3;" : "=r"(d) : "r"(a), "r"(b), "r"(c));
  } else {
    asm("fma.rn.f16x2 %0, %1, %2, %3;" : "=r"(d) : "r"(a), "r"(b), "r"(c));
  }
  return d;
}

// Starts copying to shared memory. Bytes that are not `wanted` become zeros, unread.
template <int BYTES>
DEVICE void copy_async(u32 to, const void* from, bool wanted = true) {
  if constexpr (BYTES == 16) {
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;"
                 :
                 : "r"(to), "l"(from), "r"(wanted ? 16 : 0)
                 : "memory");
  } else {
    UNROLL for (int i = 0; i < BYTES; i += 4) {
      asm volatile("cp.async.ca.shared.global [%0], [%1], 4, %2;"
                   :
                   : "r"(to + i), "l"((const u8*)from + i), "r"(wanted ? 4 : 0)
                   : "memory");
    }
  }
}

DEVICE void commit_copies() { asm volatile("cp.async.commit_group;" ::: "memory"); }

// Returns once at most PENDING of the thread's commits are on their way.
template <int PENDING>
DEVICE void await_copies() {
  asm volatile("cp.async.wait_group %0;" ::"n"(PENDING) : "memory");
}

constexpr u32 SIGNS = 0x80008000;

DEVICE u32 add_pair(u32 a, u32 b) { return fma_pair(a, BF16 ? 0x3f803f80 : 0x3c003c00, b); }
