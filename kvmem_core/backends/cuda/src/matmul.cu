// Tens or hundreds of tokens times some weight matrices, in a replayed pass.
//
// A block takes 128 outputs of one matrix, TOKENS tokens and a share of the inputs. Its four warps
// read the tokens from shared memory, and each decodes the weights of 32 outputs in registers.
// Where the inputs are shared out, the block that finishes last adds the sums, in a fixed order.
// EACH(f) applies f to the number of each matrix.

#include "weights.cuh"

constexpr int THREADS = 128, ROWS = 128, TILES = TOKENS / 8;
constexpr int DEPTH = PACKED ? 1 : 2;      // pieces of each row that a lane takes in a turn
constexpr int TURN = 4 * DEPTH * PIECE;    // inputs
constexpr int STEPS = DEPTH * PIECE / 8;   // of a turn, in which each lane takes eight inputs
constexpr int STRIDE = 4 * STEPS + 4;      // a token's 16-byte chunks, padded against bank conflicts
static_assert(2 * TOKENS * STRIDE * 16 <= SHARED_BYTES);

struct Job {
  Matrix matrix;
  T* out;
  int outputs, first;
};

// A lane's weights for one turn. It has four consecutive outputs.
struct Weights {
  Piece pieces[DEPTH][4];
  Factors factors[DEPTH][4];

  DEVICE void load(const Job& job, int turn, int inputs) {
    UNROLL for (int r = 0; r < 4; r++) {
      i64 row = min(job.first + int(threadIdx.x) / 4 * 4 + r, job.outputs - 1);
      UNROLL for (int d = 0; d < DEPTH; d++) {
        // Past the row's end the last piece is read again, and multiplied by zeros.
        int piece = min((turn * DEPTH + d) * 4 + int(threadIdx.x) % 4, inputs / PIECE - 1);
        pieces[d][r] = load_piece(job.matrix, row, piece, inputs);
        factors[d][r].load(job.matrix, row, piece * PIECE, inputs);
      }
    }
  }
};

// Asks for the start of each row's share while the kernel before is still running.
DEVICE void prefetch_weights(const Job& job, int first_input, int end_input, int inputs) {
#if __CUDA_ARCH__ >= 900
  i64 start = i64(min(job.first + int(threadIdx.x), job.outputs - 1)) * inputs + first_input;
  int bytes = min((min(end_input, inputs) - first_input) / 8 * BITS, PREFETCH_BYTES);
  for (int i = 0; i < bytes; i += 128) {
    prefetch_line((const u8*)job.matrix.weights + start * BITS / 8 + i);
  }
#endif
}

// Chunk `4 * step + t` of a token is what lane `t` of a row multiplies in that step.
DEVICE void request_tokens(uint4* stage, const u16* x, int turn, int tokens, int inputs) {
  int chunk = threadIdx.x % (4 * STEPS), step = chunk / 4, t = chunk % 4;
  int column = turn * TURN + (step / (PIECE / 8) * 4 + t) * PIECE + step % (PIECE / 8) * 8;
  UNROLL for (int base = 0; base < TOKENS; base += THREADS / (4 * STEPS)) {
    int token = base + threadIdx.x / (4 * STEPS);
    uint4* to = stage + token * STRIDE + chunk;
    if (column < inputs) {
      u32 target = __cvta_generic_to_shared(to);
      const u16* from = x + min(token, tokens - 1) * inputs + column;
      asm volatile("cp.async.cg.shared.global [%0], [%1], 16;" : : "r"(target), "l"(from) : "memory");
    } else {
      *to = {};
    }
  }
  asm volatile("cp.async.commit_group;" ::: "memory");
}

DEVICE void multiply(float (&sums)[TILES][2][4], Weights& weights, const uint4* stage) {
  const uint4* own = stage + threadIdx.x % 32 / 4 * STRIDE + threadIdx.x % 4;
  UNROLL for (int d = 0; d < DEPTH; d++) {
    UNROLL for (int r = 0; r < 4; r++) weights.pieces[d][r].take(weights.factors[d][r].joined());
    UNROLL for (int i = 0; i < PIECE / 8; i++) {
      uint4 w[4];
      UNROLL for (int r = 0; r < 4; r++) w[r] = weights.pieces[d][r].eight_in_order(i);
      UNROLL for (int tile = 0; tile < TILES; tile++) {
        uint4 b = own[8 * tile * STRIDE + 4 * (d * PIECE / 8 + i)];
        UNROLL for (int r = 0; r < 2; r++) {
          uint4 low = w[2 * r], high = w[2 * r + 1];
          mma(sums[tile][r], {low.x, high.x, low.y, high.y}, b.x, b.y);
          mma(sums[tile][r], {low.z, high.z, low.w, high.w}, b.z, b.w);
        }
      }
    }
  }
}

// Returns whether this block was the last of its outputs and tokens, and so has their whole sums.
DEVICE bool add_shares(float (&sums)[TILES][2][4], u32* arrivals, float4* partials) {
  int place = blockIdx.y * gridDim.x + blockIdx.x, shares = gridDim.z;
  float4* first = partials + place * shares * 2 * TILES * THREADS + threadIdx.x;
  UNROLL for (int n = 0; n < 2 * TILES; n++) {
    const float* s = sums[n / 2][n % 2];
    first[(blockIdx.z * 2 * TILES + n) * THREADS] = {s[0], s[1], s[2], s[3]};
  }
  // The counter wraps to zero at the last arrival, ready for the next launch.
  __threadfence();
  __syncthreads();
  bool last = threadIdx.x == 0 && atomicInc(arrivals + place, shares - 1) == shares - 1;
  if (!__syncthreads_or(last)) return false;
  __threadfence();
  UNROLL for (int n = 0; n < 8 * TILES; n++) sums[n / 8][n / 4 % 2][n % 4] = 0;
  for (int share = 0; share < shares; share++) {
    UNROLL for (int n = 0; n < 2 * TILES; n++) {
      float4 more = __ldcg(first + (share * 2 * TILES + n) * THREADS);
      float* s = sums[n / 2][n % 2];
      s[0] += more.x, s[1] += more.y, s[2] += more.z, s[3] += more.w;
    }
  }
  return true;
}

DEVICE void store(const float (&sums)[TILES][2][4], const Job& job, T* out, int tokens) {
  int row = job.first + threadIdx.x / 4 * 4;
  UNROLL for (int n = 0; n < 2 * TILES; n++) {
    int tile = n / 2, e = n % 2, token = 8 * tile + threadIdx.x % 4 * 2 + e;
    if (token >= tokens || row >= job.outputs) continue;
    float four[] = {sums[tile][0][e], sums[tile][0][e + 2], sums[tile][1][e], sums[tile][1][e + 2]};
    T* to = out + i64(token) * job.outputs + row;
    if (job.outputs % 4 == 0) {
      *(uint2*)to = {pair(four[0], four[1]), pair(four[2], four[3])};
    } else {
      UNROLL for (int r = 0; r < 4; r++) {
        if (row + r < job.outputs) to[r] = T(four[r]);
      }
    }
  }
}

KERNEL(u32* arrivals, float4* partials, const u16* x, EACH(PARAMETERS) EACH(OUT) EACH(OUTPUTS)
       int tokens, int inputs) {
  extern __shared__ __align__(128) u8 memory[];
  auto stages = (uint4(*)[TOKENS * STRIDE])memory;
  Job job;
  int rest = blockIdx.x * ROWS;
  EACH(FIND)
  int first_token = blockIdx.y * TOKENS, turns = (inputs + TURN - 1) / TURN;
  int begin = turns * blockIdx.z / gridDim.z, end = turns * (blockIdx.z + 1) / gridDim.z;
  x += first_token * inputs;
  tokens -= first_token;

  Weights next;
  next.load(job, begin, inputs);
  prefetch_weights(job, begin * TURN, end * TURN, inputs);
  await_inputs();
  request_tokens(stages[begin % 2], x, begin, tokens, inputs);
  float sums[TILES][2][4] = {};
  for (int turn = begin; turn < end; turn++) {
    Weights weights = next;
    asm volatile("cp.async.wait_group 0;" ::: "memory");
    __syncthreads();
    if (turn + 1 < end) {
      next.load(job, turn + 1, inputs);
      request_tokens(stages[(turn + 1) % 2], x, turn + 1, tokens, inputs);
    }
    multiply(sums, weights, stages[turn % 2]);
  }
  if (gridDim.z > 1 && !add_shares(sums, arrivals, partials)) return;
  store(sums, job, job.out + i64(first_token) * job.outputs, tokens);
}
