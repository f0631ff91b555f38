// The body of the second launch. A simdgroup joins the parts of one query row, for 32 channels.
const int lane = int(thread_index_in_simdgroup);
const int channel = int(threadgroup_position_in_grid.x) * 32 + lane;
const int head = int(threadgroup_position_in_grid.y);
const int token = int(threadgroup_position_in_grid.z);
// The token's sequence has `runs` items for each tile of its rows, from `first_item` on.
const int first_item = tokens[token * 3];
const int runs = tokens[token * 3 + 1];
const int row = tokens[token * 3 + 2] * GROUP + head % GROUP;
const size_t stride = size_t(KV_HEADS * ROWS * (DV + 2));
const device float* part = parts + size_t(first_item + row / ROWS * runs) * stride +
                           size_t((head / GROUP * ROWS + row % ROWS) * (DV + 2));

const bool has_sink = numbers[1] != 0.0f;
const float sink = has_sink ? float(sinks[head]) : -1e30f;
float best = sink;
for (int run = lane; run < runs; run += 32) best = max(best, part[size_t(run) * stride + DV]);
best = simd_max(best);
if (channel < DV) {
  float total = has_sink ? fast::exp(sink - best) : 0.0f;
  float sum = 0.0f;
  for (int first = 0; first < runs; first += 8) {
    // Eight at a time and with no branch, so that their loads overlap.
    UNROLLED for (int n = 0; n < 8; n++) {
      const size_t at = size_t(min(first + n, runs - 1)) * stride;
      const float weight = fast::exp(part[at + DV] - best) * float(first + n < runs);
      total = fma(weight, part[at + DV + 1], total);
      sum = fma(weight, part[at + size_t(channel)], sum);
    }
  }
  out[(size_t(token) * KV_HEADS * GROUP + size_t(head)) * DV + size_t(channel)] = Q(sum / total);
}
