// A row of the table that says where each token's recurrent state is (backends/shared/buffers.py).

#include "common.cuh"

struct TokenState {
  u64 origin, target;
  i64 place, saves, span_first, span_count;
};
