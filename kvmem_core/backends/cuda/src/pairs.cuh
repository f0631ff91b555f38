// Arithmetic on pairs of 16-bit numbers, each pair a u32 (sm_80 and later). Needs common.cuh.
//
// In a fragment of 16 rows by 8 columns, lane 4g + t holds columns 2t and 2t + 1 of row g
// (elements 0 and 1) and of row g + 8 (elements 2 and 3).

constexpr bool BF16 = SAME<T, BFloat16>;

// A power of two whose last place is worth one, so that a code can be its mantissa.
constexpr u32 POWER = BF16 ? 0x43004300 : 0x64006400;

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

constexpr u32 SIGNS = 0x80008000;

DEVICE u32 add_pair(u32 a, u32 b) { return fma_pair(a, BF16 ? 0x3f803f80 : 0x3c003c00, b); }
