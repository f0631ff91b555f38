// A span's pages as plain [heads, tokens, channels] arrays. A block does one head of one page.

#include "layout.cuh"

KERNEL(const int* table, const void* exact, const void* packed, After, Out* keys, Out* values) {
  Span span = *(const Span*)table;
  int head = blockIdx.y, slot = table[4 + blockIdx.x], base = blockIdx.x * PAGE;
  int first = first_visible(span.start), end = span.start + span.count;
  int low = max(first - base, 0), high = min(end - base, PAGE);
  i64 row = i64(head) * (end - first) + base - first;
  const void* page = find_page(exact, packed, slot);

  for (int i = low * KEY_DIM + threadIdx.x; i < high * KEY_DIM; i += blockDim.x) {
    float key = slot < 0 ? float(exact_keys(page, head)[i])
                         : packed_keys(page, head).at(i % KEY_DIM, i / KEY_DIM);
    keys[row * KEY_DIM + i] = Out(key);
  }
  if (LATENT) return;
  for (int i = low * VALUE_DIM + threadIdx.x; i < high * VALUE_DIM; i += blockDim.x) {
    int channel = i % VALUE_DIM, group = i / VALUE_DIM * VALUE_GROUPS + channel / PAGE;
    float value = slot < 0 ? float(exact_values(page, head)[i])
                           : packed_values(page, head).at(group, channel % PAGE);
    values[row * VALUE_DIM + i] = Out(value);
  }
}
