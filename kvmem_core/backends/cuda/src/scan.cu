// The gated delta rule or Mamba-2 (`Rule` in backends/interface/recurrence.py), for a ragged batch.
//
// The rows of a head's state do not interact. A block takes 16 of them through one span, and
// holds them in registers throughout, eight lanes to a row. Inputs come a chunk at a time.

#include "tokens.cuh"

constexpr int ROWS = 16, CHUNK = 16, THREADS = 8 * ROWS, QUADS = KEYS / 32;

struct Gates {
  float decay, gain;
  u64 target;  // 0 where the state after this token is not kept
};

DEVICE float dot(float4 a, float4 b) { return a.x * b.x + a.y * b.y + a.z * b.z + a.w * b.w; }

DEVICE float row_total(float x) {
  UNROLL for (int d = 4; d; d /= 2) x += __shfl_xor_sync(ALL_LANES, x, d);
  return x;
}

// `constants` has each head's -exp(log_decay), step_bias and skip.
KERNEL(const T* v, const T* q, const T* k, const T* rate, const T* gate, const float* constants,
       const TokenState* table, After, T* out, int offset, float low, float high) {
  __shared__ float4 keys[CHUNK][KEYS / 4], queries[CHUNK][KEYS / 4];
  __shared__ float values[CHUNK][ROWS];
  __shared__ Gates gates[CHUNK];
  int first = table[blockIdx.y].span_first, count = table[blockIdx.y].span_count;
  if (!count) return;  // a replay has a block for each token
  int first_row = blockIdx.x * ROWS, head = first_row / VALUES, group = head / (HEADS / GROUPS);
  int row = threadIdx.x / 8, lane = threadIdx.x % 8;
  u64 own = offset + (u64(first_row + row) * KEYS + 4 * lane) * 4, origin = table[first].origin;
  float4 state[QUADS] = {};  // an earlier pass wrote it
  UNROLL for (int i = 0; i < QUADS; i++) if (origin) state[i] = ((const float4*)(origin + own))[8 * i];
  float speed = constants[3 * head], bias = constants[3 * head + 1], skip = constants[3 * head + 2];
  await_inputs();

  for (int start = first; start < first + count; start += CHUNK) {
    int tokens = min(CHUNK, first + count - start);
    __syncthreads();
    _Pragma("unroll 4") for (int i = threadIdx.x; i < tokens * KEYS / 4; i += THREADS) {
      int token = i / (KEYS / 4), quad = i % (KEYS / 4);
      i64 at = (i64(start + token) * GROUPS + group) * KEYS + 4 * quad;
      keys[token][quad] = {float(k[at]), float(k[at + 1]), float(k[at + 2]), float(k[at + 3])};
      queries[token][quad] = {float(q[at]), float(q[at + 1]), float(q[at + 2]), float(q[at + 3])};
    }
    for (int i = threadIdx.x; i < tokens * ROWS; i += THREADS) {
      values[i / ROWS][i % ROWS] = float(v[i64(start + i / ROWS) * HEADS * VALUES + first_row + i % ROWS]);
    }
    if (threadIdx.x < tokens) {
      int token = start + threadIdx.x;
      float step = float(rate[token * HEADS + head]) + bias;
      step = fminf(fmaxf(fmaxf(step, 0) + log1pf(expf(-fabsf(step))), low), high);
      float gain = DELTA ? 1 / (1 + expf(-float(gate[token * HEADS + head]))) : step;
      gates[threadIdx.x] = {expf(speed * step), gain, table[token].saves ? table[token].target : 0};
    }
    __syncthreads();
    for (int token = 0; token < tokens; token++) {
      Gates g = gates[token];
      float4 key[QUADS];
      float value = values[token][row], known = 0, seen = 0;
      UNROLL for (int i = 0; i < QUADS; i++) {
        key[i] = keys[token][8 * i + lane];
        if (DELTA) known += dot(state[i], key[i]);
      }
      float change = g.gain * (DELTA ? value - g.decay * row_total(known) : value);
      UNROLL for (int i = 0; i < QUADS; i++) {
        float4 &s = state[i], c = key[i];
        s = {s.x * g.decay + c.x * change, s.y * g.decay + c.y * change,
             s.z * g.decay + c.z * change, s.w * g.decay + c.w * change};
        seen += dot(s, queries[token][8 * i + lane]);
        if (g.target) ((float4*)(g.target + own))[8 * i] = s;
      }
      seen = row_total(seen) + skip * value;
      if (lane == 0) out[i64(start + token) * HEADS * VALUES + first_row + row] = T(seen);
    }
  }
}
