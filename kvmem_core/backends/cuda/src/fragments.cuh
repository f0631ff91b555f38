// What both attention kernels need around the tensor cores (sm_80 and later).

#include "layout.cuh"
#include "pairs.cuh"

constexpr float LOG2E = 1.4426950408889634f;
// The running maximum starts finite, so that a row with nothing to see gives no NaN.
constexpr float LOWEST = -1e30f;

DEVICE float power_of_two(float x) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

// `key(tile, column)` is the position of a score, and `positions` those of the lane's two rows.
template <int TILES, class Key>
DEVICE void mask(float (&scores)[TILES][4], const int (&positions)[2], Key key) {
  UNROLL for (int i = 0; i < TILES; i++) {
    UNROLL for (int e = 0; e < 4; e++) {
      int distance = positions[e / 2] - key(i, threadIdx.x % 4 * 2 + e % 2);
      if (distance < 0 || (WINDOW && distance >= WINDOW)) scores[i][e] = __int_as_float(0xff800000);
    }
  }
}

// The online softmax of a lane's two rows, in base 2.
struct Softmax {
  float peak[2] = {LOWEST, LOWEST};
  float sum[2] = {0, 0};  // of this lane's columns only
  float decay[2];         // what the last step asks of everything summed before it

  // Turns scores into weights.
  template <int TILES>
  DEVICE void step(float (&scores)[TILES][4], float scale) {
    UNROLL for (int r = 0; r < 2; r++) {
      float top = fmaxf(scores[0][2 * r], scores[0][2 * r + 1]);
      UNROLL for (int i = 1; i < TILES; i++) {
        top = fmaxf(top, fmaxf(scores[i][2 * r], scores[i][2 * r + 1]));
      }
      top = fmaxf(top, __shfl_xor_sync(ALL_LANES, top, 1));
      top = fmaxf(top, __shfl_xor_sync(ALL_LANES, top, 2));
      top = fmaxf(top * scale, peak[r]);
      decay[r] = power_of_two(peak[r] - top);
      peak[r] = top;
    }
    UNROLL for (int r = 0; r < 2; r++) {
      sum[r] *= decay[r];
      UNROLL for (int i = 0; i < TILES; i++) {
        UNROLL for (int e = 2 * r; e < 2 * r + 2; e++) {
          scores[i][e] = power_of_two(fmaf(scores[i][e], scale, -peak[r]));
          sum[r] += scores[i][e];
        }
      }
    }
  }

  // Deep into a context the maximum seldom moves.
  DEVICE bool moved() const { return __any_sync(ALL_LANES, decay[0] != 1 || decay[1] != 1); }

  template <int TILES>
  DEVICE void rescale(float (&sums)[TILES][4]) const {
    UNROLL for (int i = 0; i < TILES; i++) {
      UNROLL for (int e = 0; e < 4; e++) sums[i][e] *= decay[e / 2];
    }
  }

  DEVICE float total(int r) const {
    float half = sum[r] + __shfl_xor_sync(ALL_LANES, sum[r], 1);
    return half + __shfl_xor_sync(ALL_LANES, half, 2);
  }
};

DEVICE float normalizer(float peak, float total, const T* sinks, int head) {
  if (sinks) total += power_of_two(float(sinks[head]) * LOG2E - peak);
  return 1 / total;
}
