// Reading a weight matrix: plain (BITS is 16), in MLX's affine format, or mxfp4 (MICROSCALED).

#include "common.cuh"
#include "pairs.cuh"

constexpr bool PACKED = BITS < 16;
constexpr int PIECE = PACKED ? 32 : 8;  // the weights that a lane reads at once
constexpr int WORDS = PIECE * BITS / 32;
// Eight 4-bit codes are cheapest to decode in the order 0 4, 1 5, 2 6, 3 7.
constexpr bool SHUFFLED = BITS == 4;
constexpr int SCALE_BYTES = MICROSCALED ? 1 : 2;

struct Matrix {
  const u32* weights;
  const u8* scales;
  const u16* biases;
};

struct Piece {
  u32 words[WORDS];
  u32 scale, bias;  // each twice

  DEVICE void take(u32 factors) {
    scale = __byte_perm(factors, 0, 0x1010), bias = __byte_perm(factors, 0, 0x3232);
  }

  DEVICE uint4 eight(int index) const {
    if constexpr (!PACKED) return {words[0], words[1], words[2], words[3]};
    return {two(index, 0), two(index, 1), two(index, 2), two(index, 3)};
  }

  DEVICE uint4 eight_in_order(int index) const {
    uint4 w = eight(index);
    if (!SHUFFLED) return w;
    return {__byte_perm(w.x, w.y, 0x5410), __byte_perm(w.z, w.w, 0x5410),
            __byte_perm(w.x, w.y, 0x7632), __byte_perm(w.z, w.w, 0x7632)};
  }

  DEVICE u32 two(int index, int place) const {
    if constexpr (MICROSCALED) {
      // As the lowest exponent bits and the first fraction bit, a code is its value times a power.
      u32 codes = words[index] >> 4 * place;
      u32 tiny = (codes & 0x00070007) << (BF16 ? 6 : 9) | (codes & 0x00080008) << 12;
      return fma_pair(fma_pair(tiny, BF16 ? 0x7e807e80 : 0x74007400, SIGNS), scale, SIGNS);
    } else if constexpr (SHUFFLED) {
      u32 raised = masked_or(words[index] >> 4 * place, 0x000f000f, POWER);
      return fma_pair(add_pair(raised, POWER | SIGNS), scale, bias);
    } else {
      int first = 8 * index + 2 * place;
      return fma_pair(pair(code(first), code(first + 1)), scale, bias);
    }
  }

  DEVICE float code(int index) const {
    int word = index * BITS / 32, shift = index * BITS % 32;
    u32 bits = words[word] >> shift;
    if (shift + BITS > 32) bits |= words[word + 1] << (32 - shift);
    return bits & (1 << BITS) - 1;
  }
};

// A group's scale and bias as they were loaded. Joining them has to wait for the loads.
struct Factors {
  u32 scale = 0, bias = 0;

  DEVICE void load(const Matrix& m, i64 row, int input, int inputs) {
    if (!PACKED) return;
    i64 group = row * (inputs / GROUP) + input / GROUP;
    scale = MICROSCALED ? __ldg(m.scales + group) : __ldg((const u16*)m.scales + group);
    if (!MICROSCALED) bias = __ldg(m.biases + group);
  }

  // The scale, with the bias above it.
  DEVICE u32 joined() const {
    return MICROSCALED ? pair(__uint_as_float(scale << 23), 0) : scale | bias << 16;
  }
};

// The joined factors of the group that holds an input. Past the row's end, zeros.
DEVICE u32 load_factors(const Matrix& m, i64 row, int input, int inputs) {
  if (!PACKED || input >= inputs) return 0;
  Factors factors;
  factors.load(m, row, input, inputs);
  return factors.joined();
}

// Its words only. Past the end of a row, they are zeros.
DEVICE Piece load_piece(const Matrix& m, i64 row, int piece, int inputs) {
  Piece p = {};
  if (piece * PIECE >= inputs) return p;
  const u32* from = m.weights + (row * (inputs / PIECE) + piece) * WORDS;
  UNROLL for (int i = 0; i < WORDS; i += WORDS % 4 ? 1 : 4) {
    if constexpr (WORDS % 4) {
      p.words[i] = __ldg(from + i);
    } else {
      uint4 w = __ldcs((const uint4*)(from + i));
      p.words[i] = w.x, p.words[i + 1] = w.y, p.words[i + 2] = w.z, p.words[i + 3] = w.w;
    }
  }
  return p;
}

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

// For a kernel with several matrices. FIND sets its `job` to the one that holds the output `rest`.
#define OUT(n) T *out##n,
#define OUTPUTS(n) int outputs##n,
#define FIND(n)                                    \
  if (rest >= 0) {                                 \
    job = {ARRAYS(n), out##n, outputs##n, rest};   \
    rest -= (outputs##n + ROWS - 1) / ROWS * ROWS; \
  }
