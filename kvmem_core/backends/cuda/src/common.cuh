// The sources include none of CUDA's headers, which would take seconds to parse for each kernel.
// jit.py puts a kernel's constants before them, and defines KERNEL.

#define DEVICE __device__ __forceinline__
#define UNROLL _Pragma("unroll")
#define ROLLED _Pragma("unroll 1")

using u8 = unsigned char;
using u16 = unsigned short;
using u32 = unsigned int;
using u64 = unsigned long long;
using i64 = long long;

// Arrays that only order launches (see ordering.py). `After` is the last input.
using After = const void*;
using Token = void*;

constexpr u32 ALL_LANES = 0xffffffff;

// In a replayed pass on Hopper, a kernel starts while those before it still run. Until this call
// it may touch only what no kernel of the pass writes. Anywhere else, the call does nothing.
DEVICE void await_inputs() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents;");
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

DEVICE u32 shared_address(const void* pointer) { return __cvta_generic_to_shared(pointer); }

DEVICE void prefetch_line(const void* at) { asm volatile("prefetch.global.L2 [%0];" ::"l"(at)); }

// An integer that is ordered as the float is.
DEVICE u32 sortable(float x) {
  u32 bits = __float_as_uint(x);
  return bits >> 31 ? ~bits : bits | 1u << 31;
}

template <class A, class B>
constexpr bool SAME = false;
template <class A>
constexpr bool SAME<A, A> = true;

struct BFloat16 {
  u16 bits;

  BFloat16() = default;
  DEVICE explicit BFloat16(float x) {  // by hand, since the instruction came with sm_80
    u32 all = __float_as_uint(x);
    bits = x != x ? 0x7fff : (all + 0x7fff + (all >> 16 & 1)) >> 16;
  }
  DEVICE explicit operator float() const { return __uint_as_float(u32(bits) << 16); }
};

struct Float16 {
  u16 bits;

  Float16() = default;
  DEVICE explicit Float16(float x) { asm("cvt.rn.f16.f32 %0, %1;" : "=h"(bits) : "f"(x)); }
  DEVICE explicit operator float() const {
    float x;
    asm("cvt.f32.f16 %0, %1;" : "=f"(x) : "h"(bits));
    return x;
  }
};

// [tokens][HEADS][DIM], or with `head_tokens` not zero, [HEADS][head_tokens][DIM].
template <class E, int HEADS, int DIM>
struct Operand {
  const E* data;
  int head_tokens;

  DEVICE const E* at(int token, int head) const {
    return data + i64(head_tokens ? head * head_tokens + token : token * HEADS + head) * DIM;
  }

  // As many channels as fill a `Vector`. A slice of an array can start anywhere.
  template <class Vector>
  DEVICE Vector load(int token, int head, int channel) const {
    const E* from = at(token, head) + channel;
    if (u64(data) % sizeof(Vector) == 0) return *(const Vector*)from;
    union {
      E parts[sizeof(Vector) / sizeof(E)];
      Vector vector;
    };
    UNROLL for (u32 i = 0; i < sizeof(Vector) / sizeof(E); i++) parts[i] = from[i];
    return vector;
  }
};
