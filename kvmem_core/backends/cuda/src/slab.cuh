// The rows that a team of TEAM threads stages for matmul.cu. Needs pairs.cuh.

// One turn of COUNT rows in shared memory. Each row is four runs of UNITS units.
template <int TEAM, int COUNT, int UNIT_WORDS, u32 UNITS>
struct alignas(128) Slab {
  struct alignas(UNIT_WORDS % 4 ? 4 : 16) Unit {
    u32 words[UNIT_WORDS];
  };
  static constexpr int STEP = TEAM / (4 * UNITS);  // the rows that a team copies at once
  static constexpr int COPIES = (COUNT + STEP - 1) / STEP;
  Unit units[COUNT * 4 * UNITS];

  // Units are swizzled, so that the eight lanes which read together share no bank. The compiler
  // knows `fixed`, so most of it ends up in the instruction.
  static DEVICE u32 place(u32 own, u32 fixed) {
    auto twist = [](u32 number) { return number / 8 % UNITS; };
    return (own ^ twist(own) ^ twist(fixed) ^ fixed % 8) + fixed / 8 * 8;
  }

  static DEVICE int row_of(int copy) { return threadIdx.x % TEAM / (4 * UNITS) + copy * STEP; }

  // `source(copy)` is the row of `from` for each of the thread's copies. The rest becomes zeros.
  template <class Source>
  DEVICE void request(const void* from, Source source, int rows, u32 row_bytes, int turn) {
    u32 offset = (turn * 4 * UNITS + threadIdx.x % (4 * UNITS)) * sizeof(Unit);
    const u8* column = (const u8*)from + offset;
    if (offset >= row_bytes) rows = 0;
    u32 base = shared_address(units);
    UNROLL for (int copy = 0; copy < COPIES; copy++) {
      if (COUNT % STEP && row_of(copy) >= COUNT) break;
      u32 target = base + place(threadIdx.x % TEAM, copy * TEAM) * sizeof(Unit);
      copy_async<sizeof(Unit)>(target, column + u64(source(copy)) * row_bytes, row_of(copy) < rows);
    }
  }

  // The same, for an array that is not aligned. A slice of one can start anywhere.
  template <class Source>
  DEVICE void copy_slowly(const void* from, Source source, u32 row_bytes, int turn) {
    u32 offset = (turn * 4 * UNITS + threadIdx.x % (4 * UNITS)) * sizeof(Unit);
    ROLLED for (int copy = 0; row_of(copy) < COUNT; copy++) {
      u8* to = (u8*)&units[place(threadIdx.x % TEAM, copy * TEAM)];
      const u8* row = (const u8*)from + u64(source(copy)) * row_bytes;
      ROLLED for (u32 i = 0; i < sizeof(Unit); i++) {
        to[i] = offset < row_bytes ? row[offset + i] : 0;
      }
    }
  }

  // Reads the lane's part number `index` of the row `own + fixed`.
  template <int N>
  DEVICE void read(u32 (&words)[N], int own, int fixed, int index) const {
    UNROLL for (int i = 0; i < N; i += UNIT_WORDS) {
      u32 run = 4 * own + threadIdx.x % 4;
      Unit unit = units[place(run * UNITS, 4 * fixed * UNITS + (index * N + i) / UNIT_WORDS)];
      UNROLL for (int w = 0; w < UNIT_WORDS; w++) words[i + w] = unit.words[w];
    }
  }
};
