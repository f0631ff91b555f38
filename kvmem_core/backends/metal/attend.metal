// The body of the first launch. A threadgroup takes one key head, up to ROWS query rows of one
// sequence, and a run of its pages. Its simdgroups take those pages in turn. A lane holds 8 tokens
// while it scores keys, and 8 channels while it sums values. Row r is head r % GROUP of token
// r / GROUP. The result is one part of each row's softmax: its sums, its top score and its total.
constexpr int PAGE = 64;
constexpr int THREADS = SIMDS * 32;
constexpr int WORDS = BITS / 4;  // that hold 8 codes
constexpr int SCALES = (DV + PAGE - 1) / PAGE;  // of one token's values
constexpr int ACROSS = DV <= 64 ? 8 : DV <= 128 ? 16 : 32;  // lanes that share a token's values
constexpr int WIDEST = DK > SCALES * PAGE ? DK : SCALES * PAGE;
constexpr int TOKENS_APART = 32 / ACROSS;
// Codes are fetched this many runs ahead of the arithmetic, since a load takes as long as they do.
constexpr int KEYS_AHEAD = DK % (4 * AHEAD) == 0 ? AHEAD : 4;
constexpr float LOWEST = -1e30f;
threadgroup float q[DK * ROWS];
// Each simdgroup's own: a page's folded queries, then its weights, and in the end the sums.
threadgroup float scratch[SIMDS * WIDEST * ROWS];
threadgroup float tops[SIMDS * ROWS];
threadgroup float totals[SIMDS * ROWS];

const int lane = int(thread_index_in_simdgroup);
const int simd = int(simdgroup_index_in_threadgroup);
const int kv_head = int(threadgroup_position_in_grid.y);
const int item = int(threadgroup_position_in_grid.x);
const int first_token = items[item * 8];  // of the sequence, in the pass
const int first_row = items[item * 8 + 1];
const int rows = items[item * 8 + 2];
const int start = items[item * 8 + 3];  // the sequence's first new position, from the run's start
const int table = items[item * 8 + 4];
const int pages = items[item * 8 + 5];
const int mine = simd * WIDEST * ROWS;

for (int i = simd * 32 + lane; i < ROWS * DK; i += THREADS) {
  const int row = first_row + min(i / DK, rows - 1);
  const int head = ((first_token + row / GROUP) * KV_HEADS + kv_head) * GROUP + row % GROUP;
  q[i % DK * ROWS + i / DK] = float(queries[size_t(head) * DK + size_t(i % DK)]) * numbers[0];
}
threadgroup_barrier(mem_flags::mem_threadgroup);

const int newest = start + (first_row + rows - 1) / GROUP;
const int token0 = lane % 8 * 8;
const bool upper = (lane & 16) != 0, odd = (lane & 8) != 0;
const int token = token0 + (upper ? 4 : 0) + (odd ? 2 : 0);  // the first of two that it weighs
const int channel0 = lane % ACROSS * 8;
const int scale0 = channel0 / PAGE;
// `sum` is kept times `code_place`, and without the biases, which are in `base`.
float top[ROWS], total[ROWS], base[ROWS][SCALES], sum[ROWS][8];
UNROLLED for (int r = 0; r < ROWS; r++) {
  top[r] = LOWEST;
  total[r] = 0.0f;
  UNROLLED for (int g = 0; g < SCALES; g++) base[r][g] = 0.0f;
  UNROLLED for (int j = 0; j < 8; j++) sum[r][j] = 0.0f;
}

for (int page = simd; page < pages; page += SIMDS) {
  const int slot = slots[table + page];
  const size_t row = slot < 0 ? size_t(~slot) : size_t(slot) * size_t(place[0]) + size_t(place[1]);
  const size_t block = row * KV_HEADS + size_t(kv_head);
  const bool packed = PACKS && slot >= 0;
  float value_scale[2 * SCALES], value_bias[2 * SCALES];
  UNROLLED for (int i = 0; i < 2 * SCALES; i++) {
    const size_t at = (block * PAGE + size_t(token)) * SCALES + size_t(i);
    value_scale[i] = packed ? float(value_scales[at]) : 1.0f;
    value_bias[i] = packed ? float(value_biases[at]) : 0.0f;
  }
  uint next[AHEAD * WORDS], words[AHEAD * WORDS];

  // Each quarter of the lanes scores a quarter of the channels.
  float score[ROWS][8], shift[ROWS];
  UNROLLED for (int r = 0; r < ROWS; r++) {
    shift[r] = 0.0f;
    UNROLLED for (int j = 0; j < 8; j++) score[r][j] = 0.0f;
  }
  if (packed) {
    const device uint* codes = key_codes + (block * DK * 8 + size_t(lane)) * WORDS;
    fetch_codes<KEYS_AHEAD, WORDS>(codes, 32 * WORDS, next);
    // A channel's scale moves into the queries, and its bias shifts every score of the page alike.
    UNROLLED for (int first = 0; first < DK; first += 32) {
      const int c = first + lane;
      if (DK % 32 != 0 && c >= DK) continue;
      const float scale = float(key_scales[block * DK + size_t(c)]);
      const float bias = float(key_biases[block * DK + size_t(c)]);
      UNROLLED for (int r = 0; r < ROWS; r++) {
        scratch[mine + c * ROWS + r] = q[c * ROWS + r] * scale;
        shift[r] += q[c * ROWS + r] * bias;
      }
    }
    simdgroup_barrier(mem_flags::mem_threadgroup);
    for (int step = 0; step < DK; step += 4 * KEYS_AHEAD) {
      UNROLLED for (int i = 0; i < KEYS_AHEAD * WORDS; i++) words[i] = next[i];
      codes += KEYS_AHEAD * 32 * WORDS;
      if (step + 4 * KEYS_AHEAD < DK) fetch_codes<KEYS_AHEAD, WORDS>(codes, 32 * WORDS, next);
      UNROLLED for (int n = 0; n < KEYS_AHEAD; n++) {
        float x[8];
        read_codes<BITS>(words + n * WORDS, x);
        UNROLLED for (int r = 0; r < ROWS; r++) {
          const float folded = scratch[mine + (step + 4 * n + lane / 8) * ROWS + r];
          UNROLLED for (int j = 0; j < 8; j++) score[r][j] = fma(folded, x[j], score[r][j]);
        }
      }
    }
    UNROLLED for (int r = 0; r < ROWS; r++) {
      shift[r] = simd_sum(shift[r]);
      UNROLLED for (int j = 0; j < 8; j++) score[r][j] *= 1.0f / code_place<BITS>(j);
    }
    simdgroup_barrier(mem_flags::mem_threadgroup);
  } else {
    for (int c = lane / 8 * 4; c < DK; c += 16) {
      UNROLLED for (int j = 0; j < 8; j++) {
        float x[4];
        read_four(keys + (block * PAGE + size_t(token0 + j)) * DK + size_t(c), x);
        UNROLLED for (int i = 0; i < 4; i++) {
          UNROLLED for (int r = 0; r < ROWS; r++) {
            score[r][j] = fma(q[(c + i) * ROWS + r], x[i], score[r][j]);
          }
        }
      }
    }
  }

  constexpr int VALUE_STRIDE = TOKENS_APART * SCALES * 8 * WORDS;
  size_t value_word = (block * PAGE + size_t(lane / ACROSS)) * SCALES * 8 + size_t(channel0 / 8);
  value_word *= WORDS;
  if (channel0 < DV && packed) {
    fetch_codes<AHEAD, WORDS>(value_codes + value_word, VALUE_STRIDE, next);
  }

  // The quarters add up their scores in two exchanges, after which a lane holds two tokens.
  // A token's value scales move into its weight.
  UNROLLED for (int r = 0; r < ROWS; r++) {
    float s[4];
    UNROLLED for (int j = 0; j < 4; j++) {
      const float theirs = upper ? score[r][j] : score[r][j + 4];
      s[j] = (upper ? score[r][j + 4] : score[r][j]) + simd_shuffle_xor(theirs, ushort(16));
    }
    bool seen[2];
    UNROLLED for (int j = 0; j < 2; j++) {
      s[j] = (odd ? s[j + 2] : s[j]) + simd_shuffle_xor(odd ? s[j] : s[j + 2], ushort(8));
      const int behind = start + (first_row + min(r, rows - 1)) / GROUP - (page * PAGE + token + j);
      seen[j] = behind >= 0 && (WINDOW == 0 || behind < WINDOW);
      s[j] = seen[j] ? s[j] + shift[r] : LOWEST;
    }
    const float best = max(top[r], simd_max(max(s[0], s[1])));
    const float shrink = fast::exp(top[r] - best);
    top[r] = best;
    total[r] *= shrink;
    UNROLLED for (int g = 0; g < SCALES; g++) base[r][g] *= shrink;
    UNROLLED for (int j = 0; j < 8; j++) sum[r][j] *= shrink;
    UNROLLED for (int j = 0; j < 2; j++) {
      const float weight = seen[j] ? fast::exp(s[j] - best) : 0.0f;
      total[r] += weight;
      UNROLLED for (int g = 0; g < SCALES; g++) {
        const int i = j * SCALES + g;
        scratch[mine + (token * SCALES + i) * ROWS + r] = weight * value_scale[i];
        base[r][g] = fma(weight, value_bias[i], base[r][g]);
      }
    }
  }
  simdgroup_barrier(mem_flags::mem_threadgroup);

  const int weights = mine + (lane / ACROSS * SCALES + scale0) * ROWS;
  if (channel0 < DV && packed) {
    for (int step = 0; step < PAGE; step += AHEAD * TOKENS_APART) {
      UNROLLED for (int i = 0; i < AHEAD * WORDS; i++) words[i] = next[i];
      value_word += AHEAD * VALUE_STRIDE;
      if (step + AHEAD * TOKENS_APART < PAGE) {
        fetch_codes<AHEAD, WORDS>(value_codes + value_word, VALUE_STRIDE, next);
      }
      UNROLLED for (int n = 0; n < AHEAD; n++) {
        float x[8];
        read_codes<BITS>(words + n * WORDS, x);
        UNROLLED for (int r = 0; r < ROWS; r++) {
          const float weight = scratch[weights + (step + n * TOKENS_APART) * SCALES * ROWS + r];
          UNROLLED for (int j = 0; j < 8; j++) sum[r][j] = fma(weight, x[j], sum[r][j]);
        }
      }
    }
  } else if (channel0 < DV) {
    // Past its last token an open page may hold NaN, which even a weight of zero would let in.
    const int last = min(newest - page * PAGE, PAGE - 1);
    for (int step = 0; step <= last; step += 4 * TOKENS_APART) {
      UNROLLED for (int n = 0; n < 4; n++) {
        const int t = min(step + n * TOKENS_APART + lane / ACROSS, last);
        float x[8];
        read_four(values + (block * PAGE + size_t(t)) * DV + size_t(channel0), x);
        read_four(values + (block * PAGE + size_t(t)) * DV + size_t(channel0 + 4), x + 4);
        UNROLLED for (int j = 0; j < 8; j++) x[j] *= code_place<BITS>(j);
        UNROLLED for (int r = 0; r < ROWS; r++) {
          const float weight = scratch[weights + (step + n * TOKENS_APART) * SCALES * ROWS + r];
          UNROLLED for (int j = 0; j < 8; j++) sum[r][j] = fma(weight, x[j], sum[r][j]);
        }
      }
    }
  }
  simdgroup_barrier(mem_flags::mem_threadgroup);
}

UNROLLED for (int r = 0; r < ROWS; r++) {
  float bias = 0.0f;
  UNROLLED for (int g = 0; g < SCALES; g++) {
    const float biases = simd_sum(base[r][g]);
    bias = g == scale0 ? biases : bias;
  }
  UNROLLED for (int j = 0; j < 8; j++) {
    float s = sum[r][j] * (1.0f / code_place<BITS>(j));
    UNROLLED for (int gap = ACROSS; gap < 32; gap *= 2) s += simd_shuffle_xor(s, ushort(gap));
    if (lane < ACROSS && channel0 < DV) scratch[mine + r * DV + channel0 + j] = s + bias;
  }
  const float mass = simd_sum(total[r]);
  if (lane == 0) {
    tops[simd * ROWS + r] = top[r];
    totals[simd * ROWS + r] = mass;
  }
}
threadgroup_barrier(mem_flags::mem_threadgroup);

for (int i = simd * 32 + lane; i < rows * DV; i += THREADS) {
  const int r = i / DV;
  float best = LOWEST, mass = 0.0f, s = 0.0f;
  UNROLLED for (int other = 0; other < SIMDS; other++) best = max(best, tops[other * ROWS + r]);
  UNROLLED for (int other = 0; other < SIMDS; other++) {
    const float weight = fast::exp(tops[other * ROWS + r] - best);
    mass = fma(weight, totals[other * ROWS + r], mass);
    s = fma(weight, scratch[other * WIDEST * ROWS + i], s);
  }
  const size_t part = ((size_t(item) * KV_HEADS + size_t(kv_head)) * ROWS + size_t(r)) * (DV + 2);
  parts[part + size_t(i % DV)] = s;
  if (i % DV == 0) {
    parts[part + DV] = best;
    parts[part + DV + 1] = mass;
  }
}
