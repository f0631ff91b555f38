// Attention for one long chunk on Ampere and later, over the tiles of tiles.cu.
//
// A block takes one key head, and each of its four warps ROW_TILES tiles of 16 query rows. One
// page is in shared memory at a time. Its values arrive while its keys are multiplied, and the
// next page's keys arrive while the values are.

#include "fragments.cuh"

constexpr int THREADS = 128, WARP_ROWS = 16 * ROW_TILES, ROWS = 4 * WARP_ROWS;
// Shared memory is counted in chunks of 16 bytes. A row of a tile has eight.
constexpr int TILE = 64 * 8, KEY_CHUNKS = KEY_DIM * 8, VALUE_CHUNKS = VALUE_DIM * 8;
constexpr int QUERY_CHUNKS = ROWS * KEY_DIM / 8;
static_assert(16 * (QUERY_CHUNKS + KEY_CHUNKS + VALUE_CHUNKS) <= SHARED_BYTES);

template <int CHUNKS>
DEVICE void request(uint4* to, const uint4* from) {
  u32 target = shared_address(to + threadIdx.x);
  UNROLL for (int base = 0; base < CHUNKS; base += THREADS) {
    copy_async<16>(target + 16 * base, from + threadIdx.x + base);
  }
  commit_copies();
}

// Afterwards the last request has arrived, and every warp is done with the buffer before it.
DEVICE void await_request() {
  await_copies<0>();
  __syncthreads();
}

// Where a lane's row is in a tile of shared memory, for the first 16 of its columns.
DEVICE u32 lane_place(const uint4* tile, int row, int chunk) {
  return shared_address(tile + row * 8 + (chunk ^ threadIdx.x % 8));
}

// Four matrices of 8 by 8 values, 16 * `step` columns and `chunks` further on than `place`.
// Steps only flip bits, so a lane needs four addresses in all. More would spill registers.
DEVICE uint4 load_matrices(u32 place, int step, int chunks) {
  uint4 m;
  u32 address = (place ^ 32 * step) + 16 * chunks;
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0,%1,%2,%3}, [%4];"
               : "=r"(m.x), "=r"(m.y), "=r"(m.z), "=r"(m.w)
               : "r"(address)
               : "memory");
  return m;
}

// Adds `a . b^T` to 64 columns of `c`, from `first`. `b` is one step of the tile at `chunks`.
template <int TILES>
DEVICE void multiply(float (&c)[ROW_TILES][TILES][4], int first, const uint4 (&a)[ROW_TILES],
                     u32 place, int step, int chunks) {
  UNROLL for (int n = 0; n < 8; n += 2) {
    uint4 b = load_matrices(place, step, chunks + 64 * n);
    UNROLL for (int m = 0; m < ROW_TILES; m++) {
      mma(c[m][first + n], a[m], b.x, b.y);
      mma(c[m][first + n + 1], a[m], b.z, b.w);
    }
  }
}

KERNEL(const T* query_data, const T* sinks, const int* table, const uint4* tiles, After, T* out,
       float scale, int has_sinks, int head_tokens) {
  extern __shared__ __align__(128) u8 memory[];
  uint4* queries = (uint4*)memory;
  uint4* keys = queries + QUERY_CHUNKS;
  uint4* values = keys + KEY_CHUNKS;
  const Span span = *(const Span*)table;
  const Operand<T, KV_HEADS * GROUP, KEY_DIM> source = {query_data, head_tokens};
  if (!has_sinks) sinks = nullptr;
  int head = blockIdx.y, lane = threadIdx.x % 32, warp_row = threadIdx.x / 32 * WARP_ROWS;
  // The last rows see the most keys, so they start first.
  int first_row = (gridDim.x - 1 - blockIdx.x) * ROWS;
  int last_row = min(first_row + ROWS, span.count * GROUP) - 1;
  int oldest = span.start + first_row / GROUP, newest = span.start + last_row / GROUP;
  int first_page = first_visible(oldest) / PAGE, last_page = newest / PAGE;
  const uint4* page = tiles + (i64(head) * span.pages + first_page) * (KEY_CHUNKS + VALUE_CHUNKS);
  request<KEY_CHUNKS>(keys, page);

  // Queries are tiles of [ROWS][64 channels], swizzled as the pages are.
  for (int i = threadIdx.x; i < QUERY_CHUNKS; i += THREADS) {
    int own = i / (KEY_DIM / 8), chunk = i % (KEY_DIM / 8), row = min(first_row + own, last_row);
    queries[(chunk / 8 * ROWS + own) * 8 + (chunk % 8 ^ own % 8)] =
        source.load<uint4>(span.row + row / GROUP, head * GROUP + row % GROUP, chunk * 8);
  }
  auto row_of = [&](int m, int r) { return first_row + warp_row + 16 * m + 8 * r + lane / 4; };

  u32 query_place = lane_place(queries, warp_row + lane % 16, lane / 16);
  u32 page_place = lane_place(keys, lane / 16 * 8 + lane % 8, lane / 8 % 2);

  Softmax softmax[ROW_TILES];
  float sums[ROW_TILES][VALUE_DIM / 8][4] = {};
  for (int number = first_page; number <= last_page; number++) {
    await_request();
    request<VALUE_CHUNKS>(values, page + KEY_CHUNKS);
    float scores[ROW_TILES][8][4] = {};
    UNROLL for (int k = 0; k < KEY_DIM / 16; k++) {
      uint4 q[ROW_TILES];
      UNROLL for (int m = 0; m < ROW_TILES; m++) {
        q[m] = load_matrices(query_place, k % 4, (k / 4 * ROWS + 16 * m) * 8);
      }
      multiply(scores, 0, q, page_place, k % 4, k / 4 * TILE);
    }

    await_request();
    page += KEY_CHUNKS + VALUE_CHUNKS;
    if (number < last_page) request<KEY_CHUNKS>(keys, page);
    int base = number * PAGE;
    if (base + PAGE - 1 > oldest || base < first_visible(newest)) {
      UNROLL for (int m = 0; m < ROW_TILES; m++) {
        int positions[2];
        UNROLL for (int r = 0; r < 2; r++) {
          positions[r] = span.start + min(row_of(m, r), last_row) / GROUP;
        }
        mask(scores[m], positions, [&](int tile, int column) { return base + tile * 8 + column; });
      }
    }
    UNROLL for (int m = 0; m < ROW_TILES; m++) {
      softmax[m].step(scores[m], scale * LOG2E);
      if (softmax[m].moved()) softmax[m].rescale(sums[m]);
    }
    UNROLL for (int k = 0; k < PAGE / 16; k++) {
      uint4 weights[ROW_TILES];
      UNROLL for (int m = 0; m < ROW_TILES; m++) {
        const float *a = scores[m][2 * k], *b = scores[m][2 * k + 1];
        weights[m] = {pair(a[0], a[1]), pair(a[2], a[3]), pair(b[0], b[1]), pair(b[2], b[3])};
      }
      UNROLL for (int n = 0; n < VALUE_DIM / 64; n++) {
        multiply(sums, 8 * n, weights, page_place, k, KEY_CHUNKS + n * TILE);
      }
    }
  }

  UNROLL for (int m = 0; m < ROW_TILES; m++) {
    UNROLL for (int r = 0; r < 2; r++) {
      int row = row_of(m, r), query_head = head * GROUP + row % GROUP;
      float n = normalizer(softmax[m].peak[r], softmax[m].total(r), sinks, query_head);
      if (row > last_row) continue;
      T* to = out + (i64(row / GROUP) * KV_HEADS * GROUP + query_head) * VALUE_DIM + lane % 4 * 2;
      UNROLL for (int i = 0; i < VALUE_DIM / 8; i++) {
        *(u32*)(to + i * 8) = pair(sums[m][i][2 * r] * n, sums[m][i][2 * r + 1] * n);
      }
    }
  }
}
