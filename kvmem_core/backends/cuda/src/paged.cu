// Attention straight from the pages, for a whole ragged batch.
//
// A block takes one key head, up to 16 query rows and a run of pages, which its warps take in
// turn. Row r of a span is query head r % GROUP of token r / GROUP. merge.cu then joins the
// blocks that shared a context.

#include "page_products.cuh"
#include "splits.cuh"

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
    commit_copies();
  }

  DEVICE void request_values(int slot, bool wanted) const {
    __syncwarp();
    if (wanted && is_packed(slot)) {
      memory.page.values.request<value_place>(packed_values(page(slot), head));
    } else if (wanted) {
      prefetch<PAGE * VALUE_DIM * 2>(exact_values(page(slot), head));
    }
    commit_copies();
  }

  DEVICE void await_older() const {
    await_copies<1>();
    __syncwarp();
  }
};

// A thread's part of the block's queries, as fragments. Storing them waits for their loads.
struct Queries {
  static constexpr int COUNT = (KEY_STEPS + WARPS - 1) / WARPS;
  uint2 halves[COUNT][2] = {};

  DEVICE Queries(Operand<T, KV_HEADS * GROUP, KEY_DIM> from, const Item& item, int head) {
    UNROLL for (int n = 0; n < 2 * COUNT; n++) {
      int step = n / 2 * WARPS + threadIdx.x / 32, own = threadIdx.x % 32 / 4 + n % 2 * 8;
      if (step >= KEY_STEPS || own >= item.rows) continue;
      u32 row = item.first_row + own;
      int token = item.span_row + row / GROUP;
      int channel = step * 16 + threadIdx.x % 4 * 4;
      halves[n / 2][n % 2] = from.load<uint2>(token, head * GROUP + row % GROUP, channel);
    }
  }

  DEVICE void store(uint4* to) const {
    UNROLL for (int n = 0; n < COUNT; n++) {
      const uint2* q = halves[n];
      int i = n * WARPS * 32 + threadIdx.x;
      if (i < KEY_STEPS * 32) to[i] = {q[0].x, q[1].x, q[0].y, q[1].y};
    }
  }
};

// Each block stores the new tokens that it will read. Blocks that overlap store the same bytes.
template <int DIM, class Field>
DEVICE void store_new(Operand<T, KV_HEADS, DIM> from, const Item& item, int head, u32 thread,
                      Field field) {
  int end = item.start + (item.first_row + item.rows - 1) / GROUP + 1;
  int low = max(item.start, item.first_page * PAGE), high = min(end, item.end_page * PAGE);
  ROLLED for (int i = thread; i < (high - low) * (DIM / 8); i += WARPS * 32) {
    u32 position = low + i / (DIM / 8), channel = i % (DIM / 8) * 8;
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
        float sum = fmaf(sums[i][2 * r + e], sum_gain(i), offsets[i / 8][2 * r]);
        partial.sums[spread(i, lane % 4 * 2 + e)] = sum;
      }
    }
  }
}

// Joins the warps' partials into the block's.
DEVICE void join_warps(const Shared& shared, const Item& item, Partial* partials) {
  constexpr u32 QUADS = VALUE_DIM / 4;
  ROLLED for (u32 i = threadIdx.x; i < item.rows * QUADS; i += WARPS * 32) {
    u32 row = i / QUADS, channel = i % QUADS * 4;
    float peak = LOWEST, total = 0;
    float4 sums = {};
    UNROLL for (int warp = 0; warp < WARPS; warp++) {
      peak = fmaxf(peak, shared.warps[warp].partials[row].peak);
    }
    UNROLL for (int warp = 0; warp < WARPS; warp++) {
      const Partial& from = shared.warps[warp].partials[row];
      float weight = power_of_two(from.peak - peak);
      add_weighted(sums, *(const float4*)(from.sums + channel), weight);
      total += from.total * weight;
    }
    *(float4*)(partials[row].sums + channel) = sums;
    if (channel == 0) partials[row].peak = peak, partials[row].total = total;
  }
}

KERNEL(const T* query_data, const T* keys, const T* values, void* exact, const void* packed,
       const int* table, Partial* partials, After, Token, float scale, int head_tokens,
       int appends) {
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
  Queries queries({query_data, head_tokens}, item, head);
  if (appends) {
    auto keys_of = [&](int p) { return exact_keys(reader.page(slots[p]), head); };
    auto values_of = [&](int p) { return exact_values(reader.page(slots[p]), head); };
    // A decode has few to store, so its keys and its values go to different warps.
    store_new<KEY_DIM>({keys, head_tokens}, item, head, threadIdx.x, keys_of);
    store_new<VALUE_DIM>({values, 0}, item, head, threadIdx.x ^ WARPS * 16, values_of);
  }
  queries.store(shared.queries);
  __syncthreads();
  attend(reader, item, slots, slot, shared.queries, scale * LOG2E);
  __syncthreads();
  join_warps(shared, item, partials + blockIdx.x * ROWS);
}
