// One warp multiplies 16 query rows with one head of one page.
//
// A transposing ldmatrix hands each lane 16 bits of codes from each of two rows, which is a pair
// for CODES fragments at once. So pages need no layout of their own, and in return fragments hold
// tokens and value channels in the order of `spread`. Along the keys' channels, lane t holds
// 4t to 4t + 3 of each 16, so that queries, scales and exact keys load 8 bytes at a time.

#include "fragments.cuh"

constexpr int CODES = BITS == 8 ? 2 : 4;
constexpr int KEY_STEPS = KEY_DIM / 16;
constexpr int VALUE_TILES = VALUE_GROUPS * 8;
constexpr int GROUP_CHUNKS = 8 / CODES;  // chunks of 16 bytes in a group's codes
// In float16 a small weight times a scale would underflow, so there values are dequantized.
constexpr bool FOLD_VALUES = BF16 && BITS < 16;

DEVICE int spread(int tile, int column) {
  return tile / CODES * 8 * CODES + column * CODES + tile % CODES;
}

DEVICE uint4 scale_columns(uint4 a, u32 low, u32 high) {
  return {fma_pair(a.x, low, SIGNS), fma_pair(a.y, low, SIGNS), fma_pair(a.z, high, SIGNS),
          fma_pair(a.w, high, SIGNS)};
}

// The pair of codes at `index`. Read as floats they are subnormal, and so need no converting.
// A code in the upper half of its byte stays there, which saves a shift.
DEVICE u32 tiny_codes(u32 word, int index) {
  return word >> (index * BITS & 8) & TOP_CODE * 0x10001 << index * BITS % 8;
}

// bfloat16's are so small that their products would underflow, unless the scales are raised.
DEVICE u32 raised(u32 scales) { return BF16 ? fma_pair(scales, TWO_TO_96, SIGNS) : scales; }

// What a tile of products with such codes has to be multiplied by.
DEVICE constexpr float code_gain(int tile) {
  return (BF16 ? 0x1p37f : 0x1p24f) / (1 << tile % CODES * BITS % 8);
}

// The same, for a tile of the sums of values.
DEVICE constexpr float sum_gain(int tile) { return FOLD_VALUES ? code_gain(tile) : 1; }

// For float16. As the fraction of 1024, a code counts in ones.
DEVICE u32 dequantized(u32 word, int index, u32 scale, u32 bias) {
  constexpr u32 POWER = 0x64006400;
  u32 codes = add_pair(masked_or(word >> index * BITS, TOP_CODE * 0x10001, POWER), POWER | SIGNS);
  return fma_pair(codes, scale, bias);
}

DEVICE uint4 load_transposed(const uint4* row) {
  uint4 m;
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0,%1,%2,%3}, [%4];"
               : "=r"(m.x), "=r"(m.y), "=r"(m.z), "=r"(m.w)
               : "r"(shared_address(row))
               : "memory");
  return m;
}

// Where chunk `base + lane` of codes is staged, so that the rows of an ldmatrix share no bank.
// `base` is a multiple of 32 known to the compiler.
using Place = u32(u32 base, u32 lane);

DEVICE u32 in_order(u32 base, u32 lane) { return base + lane; }

DEVICE u32 key_place(u32 base, u32 lane) {
  u32 twist = BITS == 8 ? (lane >> 4) | (base >> 4 & 2) : (lane >> 3 & 1) | (lane >> 2 & 4);
  return base + (lane ^ twist);
}

DEVICE u32 value_place(u32 base, u32 lane) {
  constexpr u32 RUN = 8 * VALUE_GROUPS;  // the chunks of CODES tokens
  u32 twist = 32 % RUN ? (base + lane) / RUN % 8 : base / RUN % 8 ^ lane / RUN;
  return base + (lane ^ twist);
}

// One head's packed keys or values in shared memory.
template <int GROUPS>
struct Staged {
  uint4 codes[GROUPS * GROUP_CHUNKS];
  alignas(16) u16 scales[GROUPS];
  alignas(16) u16 biases[GROUPS];

  template <Place place>
  DEVICE void request(Packed from) {
    copy<GROUPS * GROUP_CHUNKS, place>(codes, from.codes);
    copy<GROUPS / 8, in_order>(scales, from.scales);
    copy<GROUPS / 8, in_order>(biases, from.biases);
  }

  template <int CHUNKS, Place place>
  static DEVICE void copy(void* to, const void* from) {
    u32 lane = threadIdx.x % 32;
    const uint4* own = (const uint4*)from + lane;
    UNROLL for (int base = 0; base < CHUNKS; base += 32) {
      if (base + 32 > CHUNKS && base + lane >= CHUNKS) break;
      u32 target = shared_address(to) + (place(base, lane) - base) * 16;
      copy_async<16>(target + base * 16, own + base);
    }
  }
};

using StagedKeys = Staged<KEY_DIM>;
using StagedValues = Staged<PAGE * VALUE_GROUPS>;

// q . (code * scale + bias) = (q * scale) . code + q . bias
DEVICE void packed_scores(float (&scores)[8][4], const uint4* queries, const StagedKeys& keys) {
  u32 lane = threadIdx.x % 32;
  u32 channel = (lane & 6) * 2 + (lane & 1) + (lane >> 2 & 2);
  float offsets[4] = {};
  UNROLL for (int k = 0; k < KEY_STEPS; k++) {
    uint4 q = queries[k * 32 + lane];
    uint2 scales = ((const uint2*)keys.scales)[k * 4 + lane % 4];
    uint2 biases = ((const uint2*)keys.biases)[k * 4 + lane % 4];
    mma(offsets, q, biases.x, biases.y);
    q = scale_columns(q, raised(scales.x), raised(scales.y));
    UNROLL for (int c = 0; c < GROUP_CHUNKS; c += 2) {
      u32 chunk = channel * GROUP_CHUNKS + c + lane / 16;
      u32 place = key_place(chunk & 32, chunk % 32);
      uint4 m = load_transposed(keys.codes + k * 16 * GROUP_CHUNKS + place);
      UNROLL for (int j = 0; j < CODES; j++) {
        mma(scores[c * CODES + j], q, tiny_codes(m.x, j), tiny_codes(m.y, j));
        mma(scores[(c + 1) * CODES + j], q, tiny_codes(m.z, j), tiny_codes(m.w, j));
      }
    }
  }
  UNROLL for (int i = 0; i < 8; i++) {
    UNROLL for (int e = 0; e < 4; e++) {
      scores[i][e] = fmaf(scores[i][e], code_gain(i), offsets[e & 2]);
    }
  }
}

DEVICE void exact_scores(float (&scores)[8][4], const uint4* queries, const T* keys) {
  u32 lane = threadIdx.x % 32;
  UNROLL for (int k = 0; k < KEY_STEPS; k++) {
    uint4 q = queries[k * 32 + lane];
    UNROLL for (int i = 0; i < 8; i++) {
      uint2 b = *(const uint2*)(keys + spread(i, lane / 4) * KEY_DIM + k * 16 + lane % 4 * 4);
      mma(scores[i], q, b.x, b.y);
    }
  }
}

// p . (code * scale + bias) = (p * scale) . code + p . bias, and `offsets` sums the last term.
DEVICE void packed_sums(float (&sums)[VALUE_TILES][4], float (&offsets)[VALUE_GROUPS][4],
                        const uint4 (&weights)[4], const StagedValues& values) {
  struct alignas(4 * CODES) Run {  // the lane's tokens in CODES tiles
    u16 of[2][CODES][VALUE_GROUPS];

    DEVICE u32 both(int tile, int group) const {
      return of[0][tile % CODES][group] | u32(of[1][tile % CODES][group]) << 16;
    }
  };
  u32 lane = threadIdx.x % 32;
  Run scales, biases;
  UNROLL for (int k = 0; k < 4; k++) {
    if (2 * k % CODES == 0) {
      scales = ((const Run*)values.scales)[2 * k / CODES * 4 + lane % 4];
      biases = ((const Run*)values.biases)[2 * k / CODES * 4 + lane % 4];
    }
    u32 token = spread(2 * k, lane % 8) + (lane >> 3 & 1);
    UNROLL for (int group = 0; group < VALUE_GROUPS; group++) {
      u32 scale[2] = {scales.both(2 * k, group), scales.both(2 * k + 1, group)};
      u32 bias[2] = {biases.both(2 * k, group), biases.both(2 * k + 1, group)};
      uint4 p = weights[k];
      if (FOLD_VALUES) {
        mma(offsets[group], p, bias[0], bias[1]);
        p = scale_columns(p, raised(scale[0]), raised(scale[1]));
      }
      auto value = [&](u32 word, int j, int half) {
        return FOLD_VALUES ? tiny_codes(word, j) : dequantized(word, j, scale[half], bias[half]);
      };
      UNROLL for (int c = 0; c < GROUP_CHUNKS; c += 2) {
        u32 chunk = (token * VALUE_GROUPS + group) * GROUP_CHUNKS + c + lane / 16;
        uint4 m = load_transposed(values.codes + (chunk ^ lane % 8));
        UNROLL for (int j = 0; j < CODES; j++) {
          mma(sums[group * 8 + c * CODES + j], p, value(m.x, j, 0), value(m.y, j, 1));
          mma(sums[group * 8 + (c + 1) * CODES + j], p, value(m.z, j, 0), value(m.w, j, 1));
        }
      }
    }
  }
}

// Tokens from `end` on are not read: they may be NaN, which a weight of zero would not hide.
DEVICE void exact_sums(float (&sums)[VALUE_TILES][4], const uint4 (&weights)[4], const T* values,
                       int end) {
  struct alignas(2 * CODES) Channels {
    u32 pairs[CODES / 2];
  };
  u32 lane = threadIdx.x % 32;
  UNROLL for (int k = 0; k < 4; k++) {
    UNROLL for (int tile = 0; tile < VALUE_TILES; tile += CODES) {
      if (tile * 8 >= VALUE_DIM) break;
      int channel = spread(tile, lane / 4);
      bool real = VALUE_DIM % (8 * CODES) == 0 || channel < VALUE_DIM;
      Channels rows[4] = {};
      UNROLL for (int i = 0; i < 4; i++) {
        int token = spread(2 * k + i / 2, lane % 4 * 2 + i % 2);
        if (real && token < end) rows[i] = *(const Channels*)(values + token * VALUE_DIM + channel);
      }
      UNROLL for (int j = 0; j < CODES; j++) {
        u32 halves = j % 2 ? 0x7632 : 0x5410;
        u32 lowering = pair(1 / sum_gain(j), 1 / sum_gain(j));  // to the packed pages' measure
        uint4 p = FOLD_VALUES ? scale_columns(weights[k], lowering, lowering) : weights[k];
        mma(sums[tile + j], p,
            __byte_perm(rows[0].pairs[j / 2], rows[1].pairs[j / 2], halves),
            __byte_perm(rows[2].pairs[j / 2], rows[3].pairs[j / 2], halves));
      }
    }
  }
}
