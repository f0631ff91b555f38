// Some tokens times some weight matrices, or with EXPERTS, stacks of them (experts.py).
//
// A block takes ROWS outputs of one matrix, TOKENS tokens and a share of the inputs. Its TEAMS
// take turns at that share. A team's warps have the same inputs, and each has 32 of the outputs.
// The order of a sum is free, so in a turn each lane takes RUN consecutive inputs of its rows.
// EACH(f) applies f to the number of each matrix.

#include "weights.cuh"
#include "slab.cuh"

constexpr int ROW_TILES = 2;  // of 16 outputs, for each warp
constexpr int TEAM = 32 * TEAM_WARPS;
constexpr int THREADS = TEAM * TEAMS;
constexpr int ROWS = 16 * ROW_TILES * TEAM_WARPS;
constexpr int TOKEN_TILES = (TOKENS + 7) / 8;
constexpr int TURN = 4 * RUN;  // inputs
constexpr int RUN_GROUPS = PACKED && GROUP % RUN ? RUN / PIECE : 1;

// A block's work.
struct Job : Result {
  Matrix matrix;
  int tokens;
  const int* order;  // the row of the result for each of its tokens

  DEVICE int rows() const { return min(ROWS, outputs - first); }
  DEVICE int result_row(int token) const {
    return EXPERTS ? order[token] : blockIdx.y * TOKENS + token;
  }
};

constexpr int UNIT_WORDS = WORDS % 4 ? WORDS : 4;
using WeightSlab = Slab<TEAM, ROWS, UNIT_WORDS, RUN / PIECE * WORDS / UNIT_WORDS>;
using TokenSlab = Slab<TEAM, TOKENS, 4, RUN / 8>;

struct Stage {
  WeightSlab weights;
  TokenSlab tokens;
};

union Shared {
  Stage stages[TEAMS][STAGES];
  float sums[TEAMS][TOKENS][ROWS + 4];
};
static_assert(sizeof(Shared) <= SHARED_BYTES);

using Sums = float[TOKEN_TILES][ROW_TILES][4];

// The first of a lane's rows. Its others follow at every eighth.
DEVICE int own_row() { return threadIdx.x % TEAM / 32 * 16 * ROW_TILES + threadIdx.x % 32 / 4; }

// A lane's factors for one turn. A row of them need not be aligned, so they cannot be staged.
struct TurnFactors {
  Factors of[2 * ROW_TILES][RUN_GROUPS];

  DEVICE void load(const Job& job, int turn, u32 inputs) {
    UNROLL for (int n = 0; n < RUN_GROUPS; n++) {
      u32 group = min(turn * TURN + threadIdx.x % 4 * RUN + n * PIECE, inputs - 1) / GROUP;
      UNROLL for (int r = 0; r < 2 * ROW_TILES; r++) {
        int row = min(own_row() + 8 * r, job.rows() - 1);
        of[r][n].load(job.matrix, row * (inputs / GROUP) + group);
      }
    }
  }
};

DEVICE void multiply(Sums& sums, const Stage& stage, const TurnFactors& factors) {
  UNROLL for (int n = 0; n < RUN / PIECE; n++) {
    Piece pieces[2 * ROW_TILES];
    UNROLL for (int r = 0; r < 2 * ROW_TILES; r++) {
      stage.weights.read(pieces[r].words, own_row(), 8 * r, n);
      pieces[r].take(factors.of[r][n % RUN_GROUPS]);
    }
    UNROLL for (int i = 0; i < PIECE / 8; i++) {
      uint4 w[2 * ROW_TILES];
      UNROLL for (int r = 0; r < 2 * ROW_TILES; r++) w[r] = pieces[r].eight(i);
      UNROLL for (int tile = 0; tile < TOKEN_TILES; tile++) {
        u32 x[4];
        stage.tokens.read(x, threadIdx.x % 32 / 4 % TOKENS, 8 * tile, n * PIECE / 8 + i);
        UNROLL for (int r = 0; r < ROW_TILES; r++) {
          uint4 low = w[2 * r], high = w[2 * r + 1];
          mma(sums[tile][r], {low.x, high.x, low.y, high.y}, x[0], x[1]);
          mma(sums[tile][r], {low.z, high.z, low.w, high.w}, x[2], x[3]);
        }
      }
    }
  }
}

// The weights of the first stages travel while the kernel before is still running.
DEVICE void accumulate(Sums& sums, Stage (&stages)[STAGES], const Job& job, const void* x,
                       int sharing, u32 inputs) {
  u32 teams = TEAMS * gridDim.z;
  int turns = (inputs + teams * TURN - 1) / (teams * TURN);  // of each team
  auto in_row = [&](int turn) { return (blockIdx.z * turns + turn) * TEAMS + threadIdx.x / TEAM; };
  auto find_source = [&](int copy) -> u32 {
    return job.result_row(min(TokenSlab::row_of(copy), job.tokens - 1)) / (EXPERTS ? sharing : 1);
  };
  u32 sources[TokenSlab::COPIES];
  UNROLL for (int copy = 0; copy < TokenSlab::COPIES; copy++) sources[copy] = find_source(copy);
  auto request_weights = [&](u32 turn) {
    auto source = [](int copy) -> u32 { return WeightSlab::row_of(copy); };
    auto& slab = stages[turn % STAGES].weights;
    slab.request(job.matrix.weights, source, job.rows(), inputs / 8 * BITS, in_row(turn));
  };
  auto request_tokens = [&](u32 turn) {
    auto source = [&](int copy) { return sources[copy]; };
    auto& slab = stages[turn % STAGES].tokens;
    if (u64(x) % 16) slab.copy_slowly(x, find_source, 2 * inputs, in_row(turn));
    else slab.request(x, source, job.tokens, 2 * inputs, in_row(turn));
  };

  TurnFactors next;
  next.load(job, in_row(0), inputs);
  ROLLED for (int turn = 0; turn < min(STAGES - 1, turns); turn++) request_weights(turn);
  await_inputs();
  ROLLED for (int turn = 0; turn < STAGES - 1; turn++) {
    if (turn < turns) request_tokens(turn);
    commit_copies();
  }
  ROLLED for (u32 turn = 0; turn < turns; turn++) {
    TurnFactors factors = next;
    await_copies<STAGES - 2>();
    if (TEAM_WARPS > 1) __syncthreads();
    else __syncwarp();
    next.load(job, in_row(turn + 1), inputs);
    if (turn + STAGES - 1 < turns) {
      request_weights(turn + STAGES - 1);
      request_tokens(turn + STAGES - 1);
    }
    commit_copies();
    if (in_row(turn) * TURN < inputs) multiply(sums, stages[turn % STAGES], factors);
  }
}

// Adds up the teams' sums, in a fixed order. If the block had only a share, shares.cu goes on.
DEVICE void store(const Sums& sums, Shared& shared, const Job& job, float4* partials, int tokens) {
  __syncthreads();
  UNROLL for (int n = 0; n < TOKEN_TILES * ROW_TILES * 4; n++) {
    int tile = n / 4 / ROW_TILES, r = n / 4 % ROW_TILES, e = n % 4;
    int token = 8 * tile + threadIdx.x % 4 * 2 + e % 2;
    int row = own_row() + 16 * r + e / 2 * 8;
    if (token < TOKENS) shared.sums[threadIdx.x / TEAM][token][row] = sums[tile][r][e];
  }
  __syncthreads();
  constexpr u32 QUADS = ROWS / 4;
  ROLLED for (u32 i = threadIdx.x; i < min(job.tokens, TOKENS) * QUADS; i += THREADS) {
    u32 token = i / QUADS, quad = i % QUADS;
    float4 sum = {};
    UNROLL for (int team = 0; team < TEAMS; team++) {
      add(sum, *(const float4*)&shared.sums[team][token][4 * quad]);
    }
    int row = job.result_row(token);
    if (gridDim.z == 1) job.write(row, job.first + 4 * quad, sum);
    else partials[((blockIdx.z * tokens + row) * gridDim.x + blockIdx.x) * QUADS + quad] = sum;
  }
}

// With EXPERTS, `count` is the number of pairs that share a row of `x`. Otherwise it is the tokens.
#if EXPERTS
#define WORKSPACE const int *order, const int4 *tiles,
#else
#define WORKSPACE float4 *partials,
#endif

KERNEL(WORKSPACE const void* x, EACH(PARAMETERS) EACH(OUT) EACH(OUTPUTS) int count, int inputs) {
  extern __shared__ __align__(128) u8 memory[];
  Shared& shared = *(Shared*)memory;
  Job job = {};
  int rest = blockIdx.x * ROWS;
#define FIND(n) \
  if (job.find(rest, out##n, outputs##n, ROWS)) job.matrix = ARRAYS(n);
  EACH(FIND)
#if EXPERTS
  float4* partials = nullptr;
  await_inputs();
  int4 tile = tiles[blockIdx.y];
  if (!tile.z) return;
  job.matrix.skip(i64(tile.x) * job.outputs, inputs);
  job.order = order + tile.y;
  job.tokens = tile.z;
#else
  job.tokens = count - blockIdx.y * TOKENS;
#endif
  job.matrix.skip(job.first, inputs);
  Sums sums = {};
  accumulate(sums, shared.stages[threadIdx.x / TEAM], job, x, count, inputs);
  store(sums, shared, job, partials, count);
}
