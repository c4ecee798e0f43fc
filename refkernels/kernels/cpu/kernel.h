// What a kernel is. Each one's file defines a `Kernel`, and table.py lists them.

// An error of 1e-5 is 167 roundings of float32, so a product may pass through 160 additions: those
// of its panel, and one for each panel in LONGEST_SUM values of k. Longer sums are compensated.
enum { LONGEST_SUM = 4096 };

typedef struct Panel Panel;  // some values of k on PANEL_LINES lines: see packed.h and dense.h

typedef struct {
  // x is arranged in pieces of `piece` values, which take `piece_bytes`: the first piece of each
  // row, then the second of each, and so on. `arrange` writes the pieces of RUN values of one row,
  // `stride` bytes apart. Without it, a piece holds them as float32. They come times X_UNIT.
  void (*arrange)(char *to, int64_t stride, const float *x);
  int64_t piece, piece_bytes;
  // Add a panel's products with some rows, times SUM_UNIT, to `sums[sum_at(row, lane)]`. A panel is
  // at most `depth` values deep, which is whole pieces and divides a SPAN.
  void (*multiply)(float *sums, const Panel *w, const void *x, int64_t rows);
  int64_t depth;
  bool reads_as_stored;  // so that nothing is interleaved for it, and no SPAN limits its depth
} Kernel;

// Where a panel starts: its line among those of a task, and its first value of k. `slot` counts its
// line among those of its sweep: the panels that are multiplied before k moves on.
typedef struct {
  int64_t line, k, slot;
} Place;

// A tile is a panel's sums for a few rows, which a kernel holds in registers.
INLINE void clear_tile(Floats tile[][VECTORS], const int rows) {
  UNROLL for (int row = 0; row < rows; row++)
    UNROLL for (int v = 0; v < VECTORS; v++) tile[row][v] = splat(0);
}

INLINE void add_tile(float *sums, Floats tile[][VECTORS], const int rows) {
  UNROLL for (int row = 0; row < rows; row++) UNROLL for (int v = 0; v < VECTORS; v++) {
    float *to = sums + sum_at(row, v * LANES);
    store(to, load(to) + tile[row][v]);
  }
}
