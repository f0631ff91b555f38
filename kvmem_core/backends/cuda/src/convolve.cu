// A causal filter over each channel. A thread takes one channel of one token.
// `weights` has a row for each tap, and then the bias. A state is the last TAPS - 1 inputs.

#include "tokens.cuh"

KERNEL(const T* x, const float* weights, const TokenState* table, After, T* out, int offset) {
  int row = blockIdx.y, channel = min(blockIdx.x * blockDim.x + threadIdx.x, CHANNELS - 1u);
  TokenState token = table[row];
  float taps[TAPS + 1];
  UNROLL for (int tap = 0; tap <= TAPS; tap++) taps[tap] = weights[tap * CHANNELS + channel];
  await_inputs();
  const Kept* past = (const Kept*)(token.origin + offset) + channel;
  float inputs[TAPS], sum = taps[TAPS];
  UNROLL for (int tap = 0; tap < TAPS; tap++) {
    int back = TAPS - 1 - tap;
    inputs[tap] = back <= token.place ? float(x[i64(row - back) * CHANNELS + channel])
                  : token.origin      ? float(past[(tap + token.place) * CHANNELS])
                                      : 0;
    sum = fmaf(inputs[tap], taps[tap], sum);
  }
  out[i64(row) * CHANNELS + channel] = T(sum);
  if (!token.saves) return;
  Kept* kept = (Kept*)(token.target + offset) + channel;
  UNROLL for (int tap = 1; tap < TAPS; tap++) kept[(tap - 1) * CHANNELS] = Kept(inputs[tap]);
}
