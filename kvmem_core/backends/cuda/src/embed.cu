// A block writes the row of a weight matrix that one token picks.

#include "weights.cuh"

KERNEL(const int* tokens, PARAMETERS(0) uint4* out, int rows, int inputs) {
  await_inputs();
  int row = min(max(tokens[blockIdx.x], 0), rows - 1);
  for (int piece = threadIdx.x; piece * PIECE < inputs; piece += blockDim.x) {
    Piece p = load_piece(ARRAYS(0), row, piece, inputs);
    p.take(load_factors(ARRAYS(0), row, piece * PIECE, inputs));
    UNROLL for (int i = 0; i < PIECE / 8; i++) {
      out[(blockIdx.x * inputs + piece * PIECE) / 8 + i] = p.eight_in_order(i);
    }
  }
}
