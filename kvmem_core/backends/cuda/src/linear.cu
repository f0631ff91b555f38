// A few rows of input times some weight matrices, or with EXPERTS, stacks of them (experts.py).
//
// A block takes ROWS outputs of one matrix, and its warps share out the inputs. Weights go from
// memory straight into fragments: the order of a sum is free, so a lane takes any piece of a row,
// and the inputs that go with it. EACH(f) applies f to the number of each matrix.

#include "weights.cuh"

constexpr int ROW_TILES = ROWS / 16;
constexpr int DEPTH = PACKED ? 2 : 4;    // pieces of each row that a lane asks for at once
constexpr int PREFETCH_BYTES = 16 << 20;  // by all the blocks that can wait at once

// A block's work.
struct Job {
  Matrix matrix;
  T* out;
  int outputs, first;
  i64 base;          // the rows of the experts before its own
  const int* order;  // the row of the result for each of its tokens
  int tokens, sharing;

  DEVICE int result_row(int token) const { return EXPERTS ? order[token] : token; }
};

// Asks for the block's weights while the kernel before is still running.
DEVICE void prefetch_weights(const Job& job, int inputs) {
  i64 start = (job.base + job.first) * inputs;
  int all = min(ROWS, job.outputs - job.first) * inputs;
  int count = min(all, PREFETCH_BYTES / int(min(gridDim.x, 512u)) / BITS * 8);
  auto ask = [](const void* array, i64 offset, int bytes) {
    for (int i = 128 * threadIdx.x; i < bytes; i += 128 * 32 * WARPS) {
      prefetch_line((const u8*)array + offset + i);
    }
  };
  ask(job.matrix.weights, start * BITS / 8, count / 8 * BITS);
  if (PACKED) ask(job.matrix.scales, start / GROUP * SCALE_BYTES, count / GROUP * SCALE_BYTES);
  if (PACKED && !MICROSCALED) ask(job.matrix.biases, start / GROUP * 2, count / GROUP * 2);
}

// In the order of `Piece::eight`.
template <bool ALIGNED>
DEVICE uint4 load_inputs(const u16* at) {
  auto two = [&](int i) { return at[i] | u32(at[i + 1]) << 16; };
  uint4 x = ALIGNED ? *(const uint4*)at : uint4{two(0), two(2), two(4), two(6)};
  if (!SHUFFLED) return x;
  return {__byte_perm(x.x, x.z, 0x5410), __byte_perm(x.x, x.z, 0x7632),
          __byte_perm(x.y, x.w, 0x5410), __byte_perm(x.y, x.w, 0x7632)};
}

// Rows and tokens past the last repeat it, and are not stored.
template <bool ALIGNED>
DEVICE void multiply(float (&sums)[TOKEN_TILES][ROW_TILES][4], const Job& job, const u16* x,
                     int inputs) {
  int g = threadIdx.x % 32 / 4, t = threadIdx.x % 4;
  u32 starts[TOKEN_TILES];
  UNROLL for (int tile = 0; tile < TOKEN_TILES; tile++) {
    starts[tile] = job.result_row(min(8 * tile + g, job.tokens - 1)) / job.sharing * inputs;
  }
  for (int start = threadIdx.x / 32 * 4 * DEPTH; start * PIECE < inputs;
       start += WARPS * 4 * DEPTH) {
    // The loads of scales would take longer than those of the codes, so a row's lanes share them.
    constexpr bool SHARED = GROUP >= 64;
    Piece pieces[DEPTH][2 * ROW_TILES];
    u32 factors[DEPTH][2 * ROW_TILES];
    UNROLL for (int r = 0; r < 2 * ROW_TILES; r++) {
      i64 row = job.base + min(job.first + 8 * r + g, job.outputs - 1);
      UNROLL for (int d = 0; d < DEPTH; d++) {
        pieces[d][r] = load_piece(job.matrix, row, start + 4 * d + t, inputs);
        int piece = start + (SHARED ? 2 * t : 4 * d + t);
        if (!SHARED || !d) factors[d][r] = load_factors(job.matrix, row, piece * PIECE, inputs);
      }
    }
    if (!EXPERTS && start < WARPS * 4 * DEPTH) await_inputs();  // with the first weights on their way
    UNROLL for (int r = 0; r < 2 * ROW_TILES; r++) {
      UNROLL for (int d = 0; d < DEPTH; d++) {
        int owner = 4 * g + 2 * d + t / 2;
        pieces[d][r].take(SHARED ? __shfl_sync(ALL_LANES, factors[0][r], owner) : factors[d][r]);
      }
    }
    UNROLL for (int d = 0; d < DEPTH; d++) {
      int column = (start + 4 * d + t) * PIECE;
      UNROLL for (int i = 0; i < PIECE / 8; i++) {
        uint4 w[2 * ROW_TILES];
        UNROLL for (int r = 0; r < 2 * ROW_TILES; r++) w[r] = pieces[d][r].eight(i);
        UNROLL for (int tile = 0; tile < TOKEN_TILES; tile++) {
          const u16* at = x + starts[tile] + column + 8 * i;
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
DEVICE void store(const float (&sums)[TOKEN_TILES][ROW_TILES][4], const Job& job) {
  __shared__ float parts[WARPS][8][ROWS + 4];
  int g = threadIdx.x % 32 / 4, t = threadIdx.x % 4;
  UNROLL for (int tile = 0; tile < TOKEN_TILES; tile++) {
    if (8 * tile >= job.tokens) break;
    if (tile) __syncthreads();
    UNROLL for (int r = 0; r < ROW_TILES; r++) {
      UNROLL for (int e = 0; e < 4; e++) {
        parts[threadIdx.x / 32][2 * t + e % 2][16 * r + e / 2 * 8 + g] = sums[tile][r][e];
      }
    }
    __syncthreads();
    for (int i = threadIdx.x; i < 8 * ROWS; i += 32 * WARPS) {
      int token = i / ROWS, row = i % ROWS;
      if (8 * tile + token >= job.tokens || job.first + row >= job.outputs) continue;
      float sum = 0;
      UNROLL for (int warp = 0; warp < WARPS; warp++) sum += parts[warp][token][row];
      job.out[i64(job.result_row(8 * tile + token)) * job.outputs + job.first + row] = T(sum);
    }
  }
}

#if EXPERTS
#define ROUTING const int *order, const int4 *tiles,
#else
#define ROUTING
#endif

// `count` is the number of tokens, or with EXPERTS, of the pairs that share a row of `x`.
KERNEL(ROUTING const u16* x, EACH(PARAMETERS) EACH(OUT) EACH(OUTPUTS) int count, int inputs) {
  Job job;
  int rest = blockIdx.x * ROWS;
  EACH(FIND)
#if EXPERTS
  await_inputs();
  int4 tile = tiles[blockIdx.y];
  if (!tile.z) return;
  job.base = i64(tile.x) * job.outputs, job.order = order + tile.y;
  job.tokens = tile.z, job.sharing = count;
#else
  job.tokens = count, job.sharing = 1;
  if (inputs > WARPS * 4 * DEPTH * PIECE) prefetch_weights(job, inputs);
#endif
  float sums[TOKEN_TILES][ROW_TILES][4] = {};
  if (u64(x) % 16 == 0) {
    multiply<true>(sums, job, x, inputs);
  } else {  // a slice of an array can start anywhere
    multiply<false>(sums, job, x, inputs);
  }
  await_inputs();  // for a warp that had no inputs
  store(sums, job);
}
