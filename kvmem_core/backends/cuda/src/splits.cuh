// What the blocks of paged.cu work on, and what they leave for merge.cu.

constexpr int ROWS = 16;

// Built by paged.py. Positions and pages count from the span's first page.
struct alignas(16) Item {
  int span_row, start;
  int first_row, rows;
  int first_page, end_page, slots;
  int split, splits;
};

// One row's unnormalized result, over some of its pages.
struct alignas(16) Partial {
  float sums[VALUE_GROUPS * PAGE];
  float peak, total;
};

DEVICE void add_weighted(float4& sums, float4 more, float weight) {
  sums = {fmaf(more.x, weight, sums.x), fmaf(more.y, weight, sums.y), fmaf(more.z, weight, sums.z),
          fmaf(more.w, weight, sums.w)};
}
