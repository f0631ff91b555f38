// Attention straight from the pages, for a whole ragged batch.
//
// A block takes one key head, up to 16 query rows and a run of pages, which its warps take in
// turn. Row r of a span is query head r % GROUP of token r / GROUP. Where a context is split
// over blocks, the one that finishes last merges them, always in the same order.

#include "page_products.cuh"

constexpr int ROWS = 16;

// Built by paged.py. Positions and pages count from the span's first page.
struct alignas(16) Item {
  int span_row, start;
  int first_row, rows;
  int first_page, end_page, slots;
  int first_part, split, splits;
};

// One row's unnormalized result, over some of its pages.
struct alignas(16) Partial {
  float sums[VALUE_GROUPS * PAGE];
  float peak, total;
};

union alignas(128) WarpMemory {
  struct {
    alignas(128) StagedKeys keys;
    alignas(128) StagedValues values;
  } page;
  Partial partials[ROWS];
};

struct Shared {
  uint4 queries[KEY_STEPS * 32];
  WarpMemory warps[WARPS];
};
static_assert(sizeof(Shared) <= SHARED_BYTES);

// Four channels of one row.
struct Merged {
  float4 sums = {};
  float peak = LOWEST, total = 0;

  DEVICE void add(float4 more, float2 stats) {
    float top = fmaxf(peak, stats.x);
    float a = power_of_two(peak - top), b = power_of_two(stats.x - top);
    sums = {sums.x * a + more.x * b, sums.y * a + more.y * b, sums.z * a + more.z * b,
            sums.w * a + more.w * b};
    total = total * a + stats.y * b;
    peak = top;
  }
};

template <int BYTES>
DEVICE void prefetch(const void* from) {
  for (int i = threadIdx.x % 32 * 128; i < BYTES; i += 32 * 128) prefetch_line((const u8*)from + i);
}

// A warp's pages. The next keys travel while the values are used, and the other way round.
struct Reader {
  const void *exact, *packed;
  int head;
  WarpMemory& memory;

  DEVICE const void* page(int slot) const { return find_page(exact, packed, slot); }
  static DEVICE bool is_packed(int slot) { return BITS < 16 && slot >= 0; }

  DEVICE void request_keys(int slot, bool wanted) const {
    __syncwarp();
    if (wanted && is_packed(slot)) {
      memory.page.keys.request<key_place>(packed_keys(page(slot), head));
    } else if (wanted) {
      prefetch<PAGE * KEY_DIM * 2>(exact_keys(page(slot), head));
    }
    asm volatile("cp.async.commit_group;" ::: "memory");
  }

  DEVICE void request_values(int slot, bool wanted) const {
    __syncwarp();
    if (wanted && is_packed(slot)) {
      memory.page.values.request<value_place>(packed_values(page(slot), head));
    } else if (wanted) {
      prefetch<PAGE * VALUE_DIM * 2>(exact_values(page(slot), head));
    }
    asm volatile("cp.async.commit_group;" ::: "memory");
  }

  DEVICE void await_older() const {
    asm volatile("cp.async.wait_group 1;" ::: "memory");
    __syncwarp();
  }
};

DEVICE void load_queries(uint4* to, Operand<T, KV_HEADS * GROUP, KEY_DIM> queries,
                         const Item& item, int head) {
  for (int i = threadIdx.x; i < KEY_STEPS * 32; i += WARPS * 32) {
    uint2 q[2] = {};
    UNROLL for (int r = 0; r < 2; r++) {
      int row = item.first_row + i % 32 / 4 + 8 * r, channel = i / 32 * 16 + i % 4 * 4;
      if (row >= item.first_row + item.rows) continue;
      q[r] = queries.load<uint2>(item.span_row + row / GROUP, head * GROUP + row % GROUP, channel);
    }
    to[i] = {q[0].x, q[1].x, q[0].y, q[1].y};
  }
}

// Each block stores the new tokens that it will read. Blocks that overlap store the same bytes.
template <int DIM, class Field>
DEVICE void store_new(Operand<T, KV_HEADS, DIM> from, const Item& item, int head, int end,
                      Field field) {
  int low = max(item.start, item.first_page * PAGE), high = min(end, item.end_page * PAGE);
  for (int i = threadIdx.x; i < (high - low) * (DIM / 8); i += WARPS * 32) {
    int position = low + i / (DIM / 8), channel = i % (DIM / 8) * 8;
    *(uint4*)(field(position / PAGE) + position % PAGE * DIM + channel) =
        from.template load<uint4>(item.span_row + position - item.start, head, channel);
  }
}

// Leaves the warp's result in its partials. Its first page has been requested.
DEVICE void attend(const Reader& reader, const Item& item, const int* slots, int slot,
                   const uint4* queries, float scale) {
  int lane = threadIdx.x % 32, last_row = item.first_row + item.rows - 1;
  int oldest = item.start + item.first_row / GROUP, newest = item.start + last_row / GROUP;
  int positions[2];
  UNROLL for (int r = 0; r < 2; r++) {
    positions[r] = item.start + min(item.first_row + lane / 4 + 8 * r, last_row) / GROUP;
  }
  Softmax softmax;
  float sums[VALUE_TILES][4] = {}, offsets[VALUE_GROUPS][4] = {};

  for (int page = item.first_page + threadIdx.x / 32; page < item.end_page; page += WARPS) {
    bool more = page + WARPS < item.end_page;
    int next = more ? slots[page + WARPS] : 0, base = page * PAGE;
    float scores[8][4] = {};
    reader.await_older();
    if (Reader::is_packed(slot)) {
      packed_scores(scores, queries, reader.memory.page.keys);
    } else {
      exact_scores(scores, queries, exact_keys(reader.page(slot), reader.head));
    }
    reader.request_keys(next, more);

    if (base + PAGE - 1 > oldest || base < first_visible(newest)) {
      mask(scores, positions, [&](int tile, int column) { return base + spread(tile, column); });
    }
    softmax.step(scores, scale);
    if (softmax.moved()) softmax.rescale(sums), softmax.rescale(offsets);
    uint4 weights[4];
    UNROLL for (int k = 0; k < 4; k++) {
      const float *a = scores[2 * k], *b = scores[2 * k + 1];
      weights[k] = {pair(a[0], a[1]), pair(a[2], a[3]), pair(b[0], b[1]), pair(b[2], b[3])};
    }

    reader.await_older();
    if (Reader::is_packed(slot)) {
      packed_sums(sums, offsets, weights, reader.memory.page.values);
    } else {
      exact_sums(sums, weights, exact_values(reader.page(slot), reader.head), newest + 1 - base);
    }
    reader.request_values(next, more);
    slot = next;
  }

  UNROLL for (int r = 0; r < 2; r++) {
    float total = softmax.total(r);
    if (lane / 4 + 8 * r >= item.rows) continue;
    Partial& partial = reader.memory.partials[lane / 4 + 8 * r];
    if (lane % 4 == 0) partial.peak = softmax.peak[r], partial.total = total;
    UNROLL for (int i = 0; i < VALUE_TILES; i++) {
      UNROLL for (int e = 0; e < 2; e++) {
        partial.sums[spread(i, lane % 4 * 2 + e)] = sums[i][2 * r + e] + offsets[i / 8][2 * r];
      }
    }
  }
}

KERNEL(const T* queries, const T* sinks, const T* keys, const T* values, void* exact,
       const void* packed, const int* table, Partial* scratch, u32* arrivals, After, T* out,
       float scale, int has_sinks, int head_tokens, int appends) {
  extern __shared__ __align__(128) u8 memory[];
  Shared& shared = *(Shared*)memory;
  const Item item = ((const Item*)table)[blockIdx.x / KV_HEADS];
  if (!item.rows) return;  // a replay pads its table, to keep its grid
  // A replay gives the place of the pools' addresses, so that its graph outlives a resize.
  if (!packed) packed = ((void**)exact)[1], exact = ((void**)exact)[0];
  const int* slots = table + item.slots;
  int head = blockIdx.x % KV_HEADS, page = item.first_page + threadIdx.x / 32;

  Reader reader = {exact, packed, head, shared.warps[threadIdx.x / 32]};
  int slot = slots[min(page, item.end_page - 1)];
  reader.request_keys(slot, page < item.end_page);
  reader.request_values(slot, page < item.end_page);
  await_inputs();
  load_queries(shared.queries, {queries, head_tokens}, item, head);
  if (appends) {
    int end = item.start + (item.first_row + item.rows - 1) / GROUP + 1;
    auto keys_of = [&](int p) { return exact_keys(reader.page(slots[p]), head); };
    auto values_of = [&](int p) { return exact_values(reader.page(slots[p]), head); };
    store_new<KEY_DIM>({keys, head_tokens}, item, head, end, keys_of);
    store_new<VALUE_DIM>({values, 0}, item, head, end, values_of);
  }
  __syncthreads();
  attend(reader, item, slots, slot, shared.queries, scale * LOG2E);
  __syncthreads();

  auto finish = [&](const Merged& m, int row, int channel) {
    row += item.first_row;
    int query_head = head * GROUP + row % GROUP;
    float n = normalizer(m.peak, m.total, has_sinks ? sinks : nullptr, query_head);
    i64 index = i64(item.span_row + row / GROUP) * KV_HEADS * GROUP + query_head;
    *(uint2*)(out + index * VALUE_DIM + channel) = {pair(m.sums.x * n, m.sums.y * n),
                                                    pair(m.sums.z * n, m.sums.w * n)};
  };
  auto part = [&](int split, int row) {
    return scratch + ((item.first_part + split) * KV_HEADS + head) * ROWS + row;
  };
  constexpr int QUADS = VALUE_DIM / 4;
  for (int i = threadIdx.x; i < item.rows * QUADS; i += WARPS * 32) {
    int row = i / QUADS, channel = i % QUADS * 4;
    Merged merged;
    UNROLL for (int warp = 0; warp < WARPS; warp++) {
      const Partial& from = shared.warps[warp].partials[row];
      merged.add(*(const float4*)(from.sums + channel), {from.peak, from.total});
    }
    if (item.splits == 1) {
      finish(merged, row, channel);
    } else {
      Partial* to = part(item.split, row);
      *(float4*)(to->sums + channel) = merged.sums;
      if (channel == 0) to->peak = merged.peak, to->total = merged.total;
    }
  }
  if (item.splits == 1) return;

  // The counter wraps to zero at the last arrival, ready for the next launch.
  u32* counter = arrivals + item.first_part * KV_HEADS + head;
  __threadfence();
  __syncthreads();
  bool last = threadIdx.x == 0 && atomicInc(counter, item.splits - 1) == item.splits - 1;
  if (!__syncthreads_or(last)) return;
  __threadfence();
  for (int i = threadIdx.x; i < item.rows * QUADS; i += WARPS * 32) {
    int row = i / QUADS, channel = i % QUADS * 4;
    Merged merged;
    constexpr int BATCH = 16;  // loads in flight: one after another, they would be most of a decode
    for (int base = 0; base < item.splits; base += BATCH) {
      float4 sums[BATCH];
      float2 stats[BATCH];
      UNROLL for (int s = 0; s < BATCH; s++) {
        const Partial* from = part(min(base + s, item.splits - 1), row);
        sums[s] = __ldcg((const float4*)(from->sums + channel));
        stats[s] = __ldcg((const float2*)&from->peak);
      }
      UNROLL for (int s = 0; s < BATCH; s++) {
        if (base + s < item.splits) merged.add(sums[s], stats[s]);
      }
    }
    finish(merged, row, channel);
  }
}
