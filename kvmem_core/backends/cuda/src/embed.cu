// A block writes the row of a weight matrix that one token picks.

#include "weights.cuh"

KERNEL(const int* tokens, PARAMETERS(0) uint4* out, int rows, int inputs) {
  await_inputs();
  Matrix matrix = ARRAYS(0);
  matrix.skip(min(max(tokens[blockIdx.x], 0), rows - 1), inputs);
  out += blockIdx.x * inputs / 8;
  for (int piece = threadIdx.x; piece * PIECE < inputs; piece += blockDim.x) {
    Piece p;
    UNROLL for (int i = 0; i < WORDS; i++) p.words[i] = matrix.weights[piece * WORDS + i];
    Factors factors;
    factors.load(matrix, piece * PIECE / GROUP);
    p.take(factors);
    auto whole = [](u32 two) { return fma_pair(two, pair(GAIN, GAIN), SIGNS); };
    UNROLL for (int i = 0; i < PIECE / 8; i++) {
      uint4 w = p.eight(i);
      out[piece * PIECE / 8 + i] = {whole(w.x), whole(w.y), whole(w.z), whole(w.w)};
    }
  }
}
