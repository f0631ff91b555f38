// Reading the page format. `GroupSpec` describes it.

#define UNROLLED _Pragma("clang loop unroll(full)")

// Fetch the words of COUNT runs of eight codes, which lie `stride` words apart.
template <int COUNT, int WORDS>
METAL_FUNC void fetch_codes(const device uint* codes, int stride, thread uint* words) {
  UNROLLED for (int i = 0; i < COUNT * WORDS; i++) words[i] = codes[i / WORDS * stride + i % WORDS];
}

// The eight codes that start at `words`, each times its `code_place`. A code is set into the low
// bits of the float 2^23, where it lies, because converting an integer is slower than that.
template <int BITS>
METAL_FUNC void read_codes(const thread uint* words, thread float* x) {
  UNROLLED for (int j = 0; j < 8; j++) {
    const int bit = j * BITS;
    const uint code = (words[bit / 32] >> (bit & 16)) & (((1u << BITS) - 1u) << (bit & 15));
    x[j] = as_type<float>(code | 0x4b000000u) - 8388608.0f;
  }
}

template <int BITS>
METAL_FUNC float code_place(int j) {
  return float(1 << (j * BITS & 15));
}

// Four neighbouring 16-bit values of an exact page, in one load.
template <typename T>
METAL_FUNC void read_four(const device T* values, thread float* x) {
  const uint2 words = *(const device uint2*)values;
  x[0] = float(as_type<T>(ushort(words.x & 0xffffu)));
  x[1] = float(as_type<T>(ushort(words.x >> 16)));
  x[2] = float(as_type<T>(ushort(words.y & 0xffffu)));
  x[3] = float(as_type<T>(ushort(words.y >> 16)));
}
