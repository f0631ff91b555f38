// One layer of a page, exactly as GroupSpec lays it out.

#include "common.cuh"

constexpr int PAGE = 64;
constexpr int VALUE_GROUPS = (VALUE_DIM + PAGE - 1) / PAGE;
constexpr int PER_WORD = 32 / BITS;
constexpr int GROUP_WORDS = PAGE / PER_WORD;
constexpr u32 TOP_CODE = (1 << BITS) - 1;

// Keys are [channels][tokens], and values [tokens][channels], both in groups of 64.
struct Packed {
  u32* codes;
  T *scales, *biases;

  DEVICE Packed(const void* field, int groups, int head) {
    codes = (u32*)field + head * groups * GROUP_WORDS;
    scales = (T*)((u32*)field + KV_HEADS * groups * GROUP_WORDS) + head * groups;
    biases = scales + KV_HEADS * groups;
  }

  DEVICE float at(int group, int index) const {
    u32 word = codes[group * GROUP_WORDS + index / PER_WORD];
    u32 code = word >> (index % PER_WORD * BITS) & TOP_CODE;
    return fmaf(code, float(scales[group]), float(biases[group]));
  }
};

DEVICE Packed packed_keys(const void* page, int head) { return Packed(page, KEY_DIM, head); }

DEVICE Packed packed_values(const void* page, int head) {
  constexpr int KEY_BYTES = KV_HEADS * KEY_DIM * (GROUP_WORDS * 4 + 2 * sizeof(T));
  return Packed((const u8*)page + KEY_BYTES, PAGE * VALUE_GROUPS, head);
}

DEVICE T* exact_keys(const void* page, int head) { return (T*)page + head * PAGE * KEY_DIM; }

DEVICE T* exact_values(const void* page, int head) {
  return (T*)page + (KV_HEADS * KEY_DIM + head * VALUE_DIM) * PAGE;
}

// A page table entry is a packed slot, or the complement of an exact one.
DEVICE const void* find_page(const void* exact, const void* packed, int slot) {
  return slot < 0 ? (const u8*)exact + i64(~slot) * EXACT_BYTES
                  : (const u8*)packed + i64(slot) * PACKED_BYTES;
}

DEVICE int first_visible(int position) { return WINDOW ? max(0, position - WINDOW + 1) : 0; }

// The head of a span's table, before its slots. Positions count from the span's first page.
struct Span {
  int row, start, count, pages;
};
