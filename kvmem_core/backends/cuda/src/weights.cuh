// Reading a weight matrix: plain (BITS is 16), in MLX's affine format, or mxfp4 (MICROSCALED).

#include "common.cuh"
#include "pairs.cuh"

constexpr bool PACKED = BITS < 16;
constexpr int PIECE = PACKED ? 32 : 8;  // the weights that a lane reads at once
constexpr int WORDS = PIECE * BITS / 32;
constexpr int SCALE_BYTES = MICROSCALED ? 1 : 2;

// Read as a 16-bit float, a code is a subnormal number: itself times a tiny power of two. So it
// needs no converting. bfloat16 has the range to make up for that in the scale and in the sums,
// and then one instruction dequantizes a pair. float16 takes a second, and scales below 128.
constexpr bool LIFTED = MICROSCALED || !BF16;
// 2^126 or 2^14 for mxfp4, and else 2^15.
constexpr u32 LIFT = MICROSCALED ? (BF16 ? 0x7e807e80 : 0x74007400) : 0x78007800;
constexpr u32 SCALE_GAIN = BF16 ? TWO_TO_96 : 0x60006000;  // 2^9
constexpr u32 BIAS_GAIN = 0x2d002d00;                      // 2^-37
constexpr float GAIN = PACKED && !LIFTED ? 0x1p37f : 1;  // what a dequantized weight still lacks

struct Matrix {
  const u32* weights;
  const u8* scales;
  const u16* biases;

  DEVICE void skip(i64 rows, u32 inputs) {
    weights += rows * (inputs / PIECE * WORDS);
    if (FACTORS > 0) scales += rows * (inputs / GROUP * SCALE_BYTES);
    if (FACTORS > 1) biases += rows * (inputs / GROUP);
  }
};

// A group's scale and bias as they were loaded.
struct Factors {
  u32 scale = 0, bias = 0;

  DEVICE void load(const Matrix& m, u32 group) {
    if (!PACKED) return;
    scale = MICROSCALED ? __ldg(m.scales + group) : __ldg((const u16*)m.scales + group);
    if (!MICROSCALED) bias = __ldg(m.biases + group);
  }
};

struct Piece {
  u32 words[WORDS];
  u32 scale, bias;  // each twice

  DEVICE void take(Factors factors) {
    float power = __uint_as_float(factors.scale << 23);
    scale = MICROSCALED ? pair(power, power) : fma_pair(factors.scale * 0x10001, SCALE_GAIN, SIGNS);
    bias = factors.bias * 0x10001;
    if (!LIFTED) bias = fma_pair(bias, BIAS_GAIN, SIGNS);
  }

  DEVICE uint4 eight(int index) const {
    if constexpr (!PACKED) return {words[0], words[1], words[2], words[3]};
    return {two(4 * index), two(4 * index + 1), two(4 * index + 2), two(4 * index + 3)};
  }

  DEVICE u32 two(int index) const {
    u32 both = codes(index);
    // mxfp4's codes are floats: their bits end the exponent, and begin the fraction.
    if (MICROSCALED) both = (both & 0x00070007) << (BF16 ? 6 : 9) | (both & 0x00080008) << 12;
    if (LIFTED) both = fma_pair(both, LIFT, SIGNS);
    return fma_pair(both, scale, bias);
  }

  // A pair of codes, each in the low bits of its half.
  DEVICE u32 codes(int index) const {
    if constexpr (BITS == 4) {
      u32 even = words[index / 4] & 0x0f0f0f0f;
      u32 odd = words[index / 4] >> 4 & 0x0f0f0f0f;
      u32 picks = 0x8480 + index % 4 * 0x101;  // an 8 repeats a byte's top bit, which gives a zero
      u32 both;
      asm("prmt.b32 %0, %1, %2, %3;" : "=r"(both) : "r"(even), "r"(odd), "r"(picks));
      return both;
    } else if constexpr (BITS == 8) {
      return __byte_perm(words[index / 2], 0, index % 2 ? 0x4342 : 0x4140);
    } else {
      return code(2 * index) | code(2 * index + 1) << 16;
    }
  }

  DEVICE u32 code(int index) const {
    int word = index * BITS / 32, shift = index * BITS % 32;
    u32 bits = words[word] >> shift;
    if (shift + BITS > 32) bits |= words[word + 1] << (32 - shift);
    return bits & (1 << BITS) - 1;
  }
};

// A matrix's parameters, each with the number `n` in its name.
#if FACTORS == 2
#define PARAMETERS(n) const u32 *weights##n, const u8 *scales##n, const u16 *biases##n,
#define ARRAYS(n) {weights##n, scales##n, biases##n}
#elif FACTORS == 1
#define PARAMETERS(n) const u32 *weights##n, const u8 *scales##n,
#define ARRAYS(n) {weights##n, scales##n}
#else
#define PARAMETERS(n) const u32 *weights##n,
#define ARRAYS(n) {weights##n}
#endif

// The result of one of a launch's matrices, and a place in it.
struct Result {
  T* out;
  int outputs, first;

  // Call it for each matrix in turn. `rest` counts all their outputs, each padded to whole blocks.
  DEVICE bool find(int& rest, T* own, int count, int block) {
    if (rest < 0) return false;
    *this = {own, count, rest};
    rest -= (count + block - 1) / block * block;
    return true;
  }

  // Stores four sums, as far as there are outputs.
  DEVICE void write(int token, int output, float4 sums) const {
    T* to = out + i64(token) * outputs + output;
    u32 low = pair(GAIN * sums.x, GAIN * sums.y), high = pair(GAIN * sums.z, GAIN * sums.w);
    if (outputs % 4 == 0 && output < outputs) {
      *(uint2*)to = {low, high};
      return;
    }
    ROLLED for (int i = 0; i < min(4, outputs - output); i++) {
      to[i].bits = (i < 2 ? low : high) >> i % 2 * 16;
    }
  }
};

DEVICE void add(float4& sum, float4 more) {
  sum = {sum.x + more.x, sum.y + more.y, sum.z + more.z, sum.w + more.w};
}

#define OUT(n) T *out##n,
#define OUTPUTS(n) int outputs##n,
