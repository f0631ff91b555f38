// A block samples one row of logits, with the noise that model/sampling.py would draw in MLX.
//
// Nothing is sorted. A token's depth below the best is cut to 22 bits, and two histograms of 11
// bits find the depth at which top-k or top-p ends. They hold integers, so results repeat.

#include "common.cuh"

constexpr int THREADS = 1024, BINS = 2048;
constexpr float STEPS = 1 << 17;     // in a depth of 1
constexpr float DEEPEST = 32;        // below it, all tokens together have no weight
constexpr float HOPELESS = 21;       // no noise makes up for this depth
constexpr float FRACTION = 1 << 19;  // of a coarse bin's shortfall

// Built by replay/sampler.py. Offsets count words from the table's start, and 0 is none.
struct Choice {
  int row;
  u32 key[2];
  int mask, edits, edit_count, top_k;
  float sharpness, top_p, deepest;  // 1 / temperature or 0 if greedy, and -log(min_p)
};

struct Edit {
  float token, penalty, bias;
};

struct Row {
  const T* logits;
  const int* table;
  Choice choice;

  // Calls `f(token, score)` for each allowed token. Returns whether this thread's logits are sound.
  template <class F>
  DEVICE bool each(F f) const {
    bool sound = true;
    _Pragma("unroll 2") for (int base = 8 * threadIdx.x; base < VOCABULARY; base += 8 * THREADS) {
      u32 allowed = choice.mask ? ((const u8*)(table + choice.mask))[base / 8] : 0xff;
      struct alignas(16) { T of[8]; } eight;
      if constexpr (VOCABULARY % 8 == 0) {
        eight = *(const decltype(eight)*)(logits + base);
      } else {
        UNROLL for (int i = 0; i < 8; i++) eight.of[i] = logits[min(base + i, VOCABULARY - 1)];
      }
      UNROLL for (int i = 0; i < 8; i++) {
        float score = float(eight.of[i]);
        sound &= score <= 3.4028235e38f;
        if (allowed >> i & 1 && base + i < VOCABULARY) f(base + i, score);
      }
    }
    for (int i = threadIdx.x; i < choice.edit_count; i += THREADS) {
      Edit edit = ((const Edit*)(table + choice.edits))[i];
      float score = float(logits[int(edit.token)]);
      f(int(edit.token), (score > 0 ? score / edit.penalty : score * edit.penalty) + edit.bias);
    }
    return sound;
  }
};

// The highest score, and of equals the first token.
struct Best {
  float score = -3.4028235e38f;
  int token = 0;

  DEVICE void offer(float other, int its_token) {
    if (other > score || (other == score && its_token < token)) score = other, token = its_token;
  }

  DEVICE void agree_in_warp() {
    UNROLL for (int d = 16; d; d /= 2) {
      offer(__shfl_xor_sync(ALL_LANES, score, d), __shfl_xor_sync(ALL_LANES, token, d));
    }
  }

  DEVICE void agree() {
    __shared__ float scores[32];
    __shared__ int tokens[32];
    agree_in_warp();
    __syncthreads();
    if (threadIdx.x % 32 == 0) scores[threadIdx.x / 32] = score, tokens[threadIdx.x / 32] = token;
    __syncthreads();
    offer(scores[threadIdx.x % 32], tokens[threadIdx.x % 32]);
    agree_in_warp();
  }
};

// Running totals of a weight for each bin.
struct Totals {
  float sums[BINS], warps[32];

  template <class Weight>
  DEVICE void add_up(Weight weight) {
    __syncthreads();
    float second = weight(2 * threadIdx.x + 1), sum = weight(2 * threadIdx.x) + second;
    UNROLL for (int d = 1; d < 32; d *= 2) {
      float lower = __shfl_up_sync(ALL_LANES, sum, d);
      if (threadIdx.x % 32 >= d) sum += lower;
    }
    if (threadIdx.x % 32 == 31) warps[threadIdx.x / 32] = sum;
    __syncthreads();
    float before = 0;
    for (int warp = 0; warp < threadIdx.x / 32; warp++) before += warps[warp];
    sums[2 * threadIdx.x] = before + sum - second, sums[2 * threadIdx.x + 1] = before + sum;
    __syncthreads();
  }

  DEVICE int reaching(float target) const {
    int below = __syncthreads_count(sums[threadIdx.x] < target);
    return min(BINS - 1, below + __syncthreads_count(sums[THREADS + threadIdx.x] < target));
  }

  DEVICE float before(int bin) const { return bin ? sums[bin - 1] : 0; }
};

// Returns the last step of depth that top-k and top-p let in.
template <class Depth>
DEVICE int cutoff(const Row& row, Depth depth) {
  __shared__ u32 counts[BINS], shortfalls[BINS], fine[BINS];
  __shared__ Totals totals;
  const Choice& choice = row.choice;
  bool nucleus = choice.top_p < 1;
  for (int i = threadIdx.x; i < BINS; i += THREADS) counts[i] = shortfalls[i] = 0;
  __syncthreads();
  row.each([&](int, float score) {
    if (!(depth(score) < DEEPEST)) return;
    int step = depth(score) * STEPS;
    atomicAdd(counts + step / BINS, 1);
    float within = step % BINS / STEPS;  // its weight is the bin's times exp(-within)
    if (nucleus) atomicAdd(shortfalls + step / BINS, u32((1 - within / 2) * within * FRACTION + .5f));
  });
  auto refine = [&](int bin) {
    __syncthreads();
    for (int i = threadIdx.x; i < BINS; i += THREADS) fine[i] = 0;
    __syncthreads();
    row.each([&](int, float score) {
      int step = depth(score) < DEEPEST ? int(depth(score) * STEPS) : BINS * BINS;
      if (step / BINS == bin) atomicAdd(fine + step % BINS, 1);
    });
  };
  auto weight = [](int step) { return expf(-step / STEPS); };

  int bin = BINS - 1, limit = BINS * BINS - 1;
  float last_bin = 0;  // the weight of the top k within `bin`
  if (choice.top_k) {
    totals.add_up([&](int i) { return float(counts[i]); });
    bin = totals.reaching(choice.top_k);
    float left = choice.top_k - totals.before(bin);
    refine(bin);
    totals.add_up([&](int i) { return float(fine[i]); });
    limit = bin * BINS + totals.reaching(left);
    if (!nucleus) return limit;
    float ties = fmaxf(0, totals.sums[limit % BINS] - left);
    totals.add_up([&](int i) { return fine[i] * weight(bin * BINS + i); });
    last_bin = totals.sums[limit % BINS] - ties * weight(limit);
  }
  totals.add_up([&](int i) { return (counts[i] - shortfalls[i] / FRACTION) * weight(i * BINS); });
  float target = choice.top_p * (totals.before(bin) + last_bin);
  bin = totals.reaching(target);
  target -= totals.before(bin);
  refine(bin);
  totals.add_up([&](int i) { return fine[i] * weight(bin * BINS + i); });
  return min(limit, bin * BINS + totals.reaching(target));
}

// Word `index` of MLX's random bits for a row: Threefry-2x32, with a counter for each half.
DEVICE u32 random_bits(const u32 (&key)[2], u32 index) {
  constexpr u32 HALF = (VOCABULARY + 1) / 2;
  constexpr int TURNS[2][4] = {{13, 15, 26, 6}, {17, 29, 16, 24}};
  u32 keys[3] = {key[0], key[1], key[0] ^ key[1] ^ 0x1bd11bda};
  u32 x = index % HALF, y = x + HALF < VOCABULARY ? x + HALF : 0;
  x += keys[0], y += keys[1];
  UNROLL for (int round = 0; round < 5; round++) {
    UNROLL for (int i = 0; i < 4; i++) {
      x += y;
      y = (y << TURNS[round % 2][i] | y >> (32 - TURNS[round % 2][i])) ^ x;
    }
    x += keys[(round + 1) % 3], y += keys[(round + 2) % 3] + round + 1;
  }
  return index < HALF ? x : y;
}

KERNEL(const T* logits, const int* table, int* tokens, int2* results) {
  Choice choice = ((const Choice*)table)[blockIdx.x];
  Row row = {logits + i64(choice.row) * VOCABULARY, table, choice};
  Best best;
  bool sound = row.each([&](int token, float score) { best.offer(score, token); });
  sound = !__syncthreads_or(!sound);
  best.agree();
  if (choice.sharpness && sound) {
    auto depth = [&, top = best.score](float score) { return (top - score) * choice.sharpness; };
    int limit = choice.top_k || choice.top_p < 1 ? cutoff(row, depth) : BINS * BINS;
    Best noisy;
    row.each([&](int token, float score) {
      float d = depth(score);
      if (!(d < HOPELESS) || d > choice.deepest || int(d * STEPS) > limit) return;
      float uniform = fminf(random_bits(choice.key, token) / 4294967296.f, 0.99999994f);
      noisy.offer(-d - logf(-logf(fmaxf(uniform, 1e-20f))), token);
    });
    noisy.agree();
    best = noisy;
  }
  if (threadIdx.x == 0) tokens[blockIdx.x] = best.token, results[blockIdx.x] = {best.token, sound};
}
