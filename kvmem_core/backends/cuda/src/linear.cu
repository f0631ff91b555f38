// A few rows of input times up to three weight matrices, plain or in MLX's affine 4-bit format.
//
// A block takes ROWS outputs of one matrix, and its warps share out the inputs. Weights go from
// memory straight into fragments: the order of a sum is free, so a lane takes any 16 bytes of a
// row, and the inputs that go with them. EACH(f) applies f to the number of each matrix.

#include "common.cuh"
#include "pairs.cuh"

constexpr bool PACKED = QUANTIZED;
constexpr int WARPS = 8;
constexpr int ROW_TILES = ROWS / 16;
constexpr int PIECE = PACKED ? 32 : 8;  // weights in a lane's 16 bytes
constexpr int DEPTH = PACKED ? 2 : 4;   // pieces of each row that a lane asks for at once

struct Matrix {
  const uint4* weights;
  const u16* scales;
  const u16* biases;
  T* out;
  int outputs;
};

struct Piece {
  u32 words[4];
  u32 scale, bias;  // each twice

  // Eight weights. Codes come in the order 0 4, 1 5, 2 6, 3 7.
  DEVICE uint4 eight(int index) const {
    if (!PACKED) return {words[0], words[1], words[2], words[3]};
    auto value = [&](int shift) {
      u32 codes = add_pair(words[index] >> shift & 0x000f000f | POWER, POWER | SIGNS);
      return fma_pair(codes, scale, bias);
    };
    return {value(0), value(4), value(8), value(12)};
  }
};

// Past the end of a row, it is zeros.
DEVICE Piece load_piece(const Matrix& m, int row, int piece, int inputs) {
  Piece p = {};
  if (piece * PIECE >= inputs) return p;
  uint4 words = __ldcs(m.weights + i64(row) * (inputs / PIECE) + piece);
  p = {{words.x, words.y, words.z, words.w}};
  if (PACKED) {
    i64 group = i64(row) * (inputs / GROUP) + piece * PIECE / GROUP;
    p.scale = __ldg(m.scales + group) * 0x10001u;
    p.bias = __ldg(m.biases + group) * 0x10001u;
  }
  return p;
}

// In the order of `Piece::eight`.
template <bool ALIGNED>
DEVICE uint4 load_inputs(const u16* at) {
  auto two = [&](int i) { return at[i] | u32(at[i + 1]) << 16; };
  uint4 x = ALIGNED ? __ldg((const uint4*)at) : uint4{two(0), two(2), two(4), two(6)};
  if (!PACKED) return x;
  return {__byte_perm(x.x, x.z, 0x5410), __byte_perm(x.x, x.z, 0x7632),
          __byte_perm(x.y, x.w, 0x5410), __byte_perm(x.y, x.w, 0x7632)};
}

// Rows and tokens past the last repeat it, and are not stored.
template <bool ALIGNED>
DEVICE void multiply(float (&sums)[TOKEN_TILES][ROW_TILES][4], const Matrix& m, int first,
                     const u16* x, int tokens, int inputs) {
  int g = threadIdx.x % 32 / 4, t = threadIdx.x % 4;
  for (int start = threadIdx.x / 32 * 4 * DEPTH; start * PIECE < inputs;
       start += WARPS * 4 * DEPTH) {
    Piece pieces[DEPTH][2 * ROW_TILES];
    UNROLL for (int d = 0; d < DEPTH; d++) {
      UNROLL for (int r = 0; r < 2 * ROW_TILES; r++) {
        int row = min(first + 8 * r + g, m.outputs - 1);
        pieces[d][r] = load_piece(m, row, start + 4 * d + t, inputs);
      }
    }
    UNROLL for (int d = 0; d < DEPTH; d++) {
      int column = (start + 4 * d + t) * PIECE;
      UNROLL for (int i = 0; i < PIECE / 8; i++) {
        uint4 w[2 * ROW_TILES];
        UNROLL for (int r = 0; r < 2 * ROW_TILES; r++) w[r] = pieces[d][r].eight(i);
        UNROLL for (int tile = 0; tile < TOKEN_TILES; tile++) {
          const u16* at = x + min(8 * tile + g, tokens - 1) * inputs + column + 8 * i;
          uint4 b = column < inputs ? load_inputs<ALIGNED>(at) : uint4{};
          UNROLL for (int r = 0; r < ROW_TILES; r++) {
            uint4 low = w[2 * r], high = w[2 * r + 1];
            mma(sums[tile][r], {low.x, high.x, low.y, high.y}, b.x, b.y);
            mma(sums[tile][r], {low.z, high.z, low.w, high.w}, b.z, b.w);
          }
        }
      }
    }
  }
}

// Adds up the warps' sums, in a fixed order.
DEVICE void store(const float (&sums)[TOKEN_TILES][ROW_TILES][4], const Matrix& m, int first,
                  int tokens) {
  __shared__ float parts[WARPS][8][ROWS + 4];
  int g = threadIdx.x % 32 / 4, t = threadIdx.x % 4;
  int token = threadIdx.x / ROWS, row = threadIdx.x % ROWS;
  UNROLL for (int tile = 0; tile < TOKEN_TILES; tile++) {
    if (8 * tile >= tokens) break;
    if (tile) __syncthreads();
    UNROLL for (int r = 0; r < ROW_TILES; r++) {
      UNROLL for (int e = 0; e < 4; e++) {
        parts[threadIdx.x / 32][2 * t + e % 2][16 * r + e / 2 * 8 + g] = sums[tile][r][e];
      }
    }
    __syncthreads();
    if (token < 8 && 8 * tile + token < tokens && first + row < m.outputs) {
      float sum = 0;
      UNROLL for (int warp = 0; warp < WARPS; warp++) sum += parts[warp][token][row];
      m.out[i64(8 * tile + token) * m.outputs + first + row] = T(sum);
    }
  }
}

#if QUANTIZED
#define PARAMETERS(n) const uint4 *weights##n, const u16 *scales##n, const u16 *biases##n,
#define ARRAYS(n) weights##n, scales##n, biases##n
#else
#define PARAMETERS(n) const uint4 *weights##n,
#define ARRAYS(n) weights##n, nullptr, nullptr
#endif
#define OUT(n) T *out##n,
#define OUTPUTS(n) int outputs##n,
#define FIND(n)                                        \
  if (rest >= 0) {                                     \
    m = {ARRAYS(n), out##n, outputs##n}, first = rest; \
    rest -= (outputs##n + ROWS - 1) / ROWS * ROWS;     \
  }

KERNEL(const u16* x, EACH(PARAMETERS) EACH(OUT) EACH(OUTPUTS) int tokens, int inputs) {
  Matrix m;
  int rest = blockIdx.x * ROWS, first;
  EACH(FIND)
  float sums[TOKEN_TILES][ROW_TILES][4] = {};
  if (u64(x) % 16 == 0) {
    multiply<true>(sums, m, first, x, tokens, inputs);
  } else {  // a slice of an array can start anywhere
    multiply<false>(sums, m, first, x, tokens, inputs);
  }
  store(sums, m, first, tokens);
}
