// A block stores one token's keys and values. Its place is `slot * PAGE + offset`.

#include "layout.cuh"

template <int DIM>
DEVICE void store(Operand<T, KV_HEADS, DIM> from, T* first_head) {
  constexpr int WIDTH = DIM * sizeof(T) % 16 == 0 && EXACT_BYTES % 16 == 0 ? 16 / sizeof(T) : 1;
  struct alignas(WIDTH * sizeof(T)) Vector {
    T of[WIDTH];
  };
  for (int i = threadIdx.x * WIDTH; i < KV_HEADS * DIM; i += blockDim.x * WIDTH) {
    int head = i / DIM, channel = i % DIM;
    *(Vector*)(first_head + head * PAGE * DIM + channel) =
        from.template load<Vector>(blockIdx.x, head, channel);
  }
}

KERNEL(const T* keys, const T* values, const int* places, void* exact, After, Token,
       int head_tokens) {
  int place = places[blockIdx.x], token = place % PAGE;
  const void* page = find_page(exact, nullptr, ~(place / PAGE));
  store<KEY_DIM>({keys, head_tokens}, exact_keys(page, 0) + token * KEY_DIM);
  if constexpr (!LATENT) store<VALUE_DIM>({values, 0}, exact_values(page, 0) + token * VALUE_DIM);
}
