// Attention for one long chunk on Hopper, over the tiles of tiles.cu.
//
// A block takes 128 query rows, one key head and SLICE value channels. Its two warpgroups take
// turns at the tensor cores, so that one's softmax hides behind the other's products. Turn j
// multiplies by the keys of step j and the values of step j - 1, which one stage holds.

#include "hopper.cuh"

constexpr int ROWS = 128, STAGES = 3, STEP = STEP_PAGES * PAGE;
constexpr int KEY_BYTES = KEY_DIM * PAGE * 2, SLICE_BYTES = SLICE * PAGE * 2;
constexpr int PAGE_BYTES = (KEY_DIM + VALUE_DIM) * PAGE * 2;
constexpr int STAGE_BYTES = STEP_PAGES * (KEY_BYTES + SLICE_BYTES);
static_assert(1024 + STAGES * (STAGE_BYTES + 8) <= SHARED_BYTES);

struct Stages {
  u32 memory;
  const u8* pages;
  int steps;

  DEVICE u32 keys(int turn) const { return memory + turn % STAGES * STAGE_BYTES; }
  DEVICE u32 values(int turn) const { return keys(turn) + STEP_PAGES * KEY_BYTES; }
  DEVICE u32 barrier(int turn) const { return memory + STAGES * STAGE_BYTES + turn % STAGES * 8; }

  DEVICE void request(int turn) const {
    if (turn > steps) return;
    int bytes = (turn < steps ? KEY_BYTES : 0) + (turn > 0 ? SLICE_BYTES : 0);
    expect_bytes(barrier(turn), STEP_PAGES * bytes);
    UNROLL for (int p = 0; p < STEP_PAGES; p++) {
      const u8* page = pages + i64(turn * STEP_PAGES + p) * PAGE_BYTES;
      const u8* slice = page - STEP_PAGES * PAGE_BYTES + KEY_BYTES + blockIdx.z * SLICE_BYTES;
      if (turn < steps) bulk_copy(keys(turn) + p * KEY_BYTES, page, KEY_BYTES, barrier(turn));
      if (turn > 0) bulk_copy(values(turn) + p * SLICE_BYTES, slice, SLICE_BYTES, barrier(turn));
    }
  }
};

KERNEL(const T* query_data, const T* sinks, const int* table, const void* tiles, After, T* out,
       float scale, int has_sinks, int head_tokens) {
  extern __shared__ u8 memory[];
  const Span span = *(const Span*)table;
  const Operand<T, KV_HEADS * GROUP, KEY_DIM> queries = {query_data, head_tokens};
  if (!has_sinks) sinks = nullptr;
  int head = blockIdx.y, lane = threadIdx.x % 32;
  int team = __shfl_sync(ALL_LANES, threadIdx.x / 128, 0);
  // The last rows see the most keys, so they start first.
  int first_row = (gridDim.x - 1 - blockIdx.x) * ROWS;
  int last_row = min(first_row + ROWS, span.count * GROUP) - 1;
  int oldest = span.start + first_row / GROUP, newest = span.start + last_row / GROUP;
  int first_step = first_visible(oldest) / STEP, steps = newest / STEP + 1 - first_step;
  int head_pages = (span.pages + STEP_PAGES - 1) / STEP_PAGES * STEP_PAGES;
  i64 first_page = i64(head) * head_pages + first_step * STEP_PAGES;
  const Stages stages = {(shared_address(memory) + 1023) & ~1023u,
                         (const u8*)tiles + first_page * PAGE_BYTES, steps};
  if (threadIdx.x == 0) {
    for (int turn = 0; turn < STAGES; turn++) create_barrier(stages.barrier(turn));
    for (int turn = 0; turn < STAGES; turn++) stages.request(turn);
  }

  int own_row = first_row + threadIdx.x / 32 * 16 + lane / 4, positions[2];
  uint4 q[KEY_DIM / 16];
  UNROLL for (int r = 0; r < 2; r++) {
    int row = min(own_row + 8 * r, last_row);
    positions[r] = span.start + row / GROUP;
    auto load = [&](int channel) {
      int token = span.row + row / GROUP;
      return queries.load<u32>(token, head * GROUP + row % GROUP, channel + lane % 4 * 2);
    };
    UNROLL for (int k = 0; k < KEY_DIM / 16; k++) {
      (r ? q[k].y : q[k].x) = load(k * 16);
      (r ? q[k].w : q[k].z) = load(k * 16 + 8);
    }
  }
  __syncthreads();

  Softmax softmax;
  float scores[STEP / 8][4] = {}, sums[SLICE / 8][4] = {};
  uint4 weights[STEP / 16];

  auto take_turn = [&](int turn) {
    await_bytes(stages.barrier(turn), turn / STAGES % 2);
    asm volatile("bar.sync %0, 256;" ::"r"(1 + team) : "memory");
  };
  auto pass_turn = [&] { asm volatile("bar.arrive %0, 256;" ::"r"(2 - team) : "memory"); };
  auto multiply_keys = [&](int turn) {
    begin_products();
    UNROLL for (int k = 0; k < KEY_DIM / 16; k++) {
      UNROLL for (int p = 0; p < STEP_PAGES; p++) {
        u32 tile = stages.keys(turn) + p * KEY_BYTES + k / 4 * TILE_BYTES;
        wgmma(scores + p * 8, q[k], tile, k % 4, k > 0);
      }
    }
    commit_products();
  };
  auto multiply_values = [&](int turn) {
    begin_products();
    UNROLL for (int k = 0; k < STEP / 16; k++) {
      UNROLL for (int n = 0; n < SLICE / 64; n++) {
        u32 tile = stages.values(turn) + k / 4 * SLICE_BYTES + n * TILE_BYTES;
        wgmma(sums + n * 8, weights[k], tile, k % 4, true);
      }
    }
    commit_products();
  };
  auto weigh = [&](int turn) {
    pin(scores);
    int base = (first_step + turn) * STEP;
    if (base + STEP - 1 > oldest || base < first_visible(newest)) {
      mask(scores, positions, [&](int tile, int column) { return base + tile * 8 + column; });
    }
    softmax.step(scores, scale * LOG2E);
    pin(scores);
  };
  auto round_weights = [&] {
    pin(scores);
    UNROLL for (int k = 0; k < STEP / 16; k++) {
      const float *a = scores[2 * k], *b = scores[2 * k + 1];
      weights[k] = {pair(a[0], a[1]), pair(a[2], a[3]), pair(b[0], b[1]), pair(b[2], b[3])};
    }
    pin(weights), pin(sums);
  };

  pin(q), pin(scores);
  if (team == 1) pass_turn();
  take_turn(0);
  multiply_keys(0);
  pass_turn();
  await_products<0>();
  weigh(0);
  round_weights();
  for (int turn = 1; turn < steps; turn++) {
    take_turn(turn);
    multiply_keys(turn);
    multiply_values(turn);
    pass_turn();
    // Once the second warpgroup has its turn, both are done with the stage before.
    if (threadIdx.x == 128) stages.request(turn - 1 + STAGES);
    await_products<1>();
    weigh(turn);
    await_products<0>();
    pin(sums);
    if (softmax.moved()) softmax.rescale(sums);
    round_weights();
  }
  take_turn(steps);
  multiply_values(steps);
  if (team == 0) pass_turn();
  await_products<0>();
  pin(sums);

  UNROLL for (int r = 0; r < 2; r++) {
    int row = own_row + 8 * r, query_head = head * GROUP + row % GROUP;
    float n = normalizer(softmax.peak[r], softmax.total(r), sinks, query_head);
    if (row > last_row) continue;
    i64 index = i64(row / GROUP) * KV_HEADS * GROUP + query_head;
    T* to = out + index * VALUE_DIM + blockIdx.z * SLICE + lane % 4 * 2;
    UNROLL for (int i = 0; i < SLICE / 8; i++) {
      *(u32*)(to + i * 8) = pair(sums[i][2 * r] * n, sums[i][2 * r + 1] * n);
    }
  }
}
