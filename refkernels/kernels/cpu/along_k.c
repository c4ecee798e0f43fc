// One row of x by weights in rows order or tile order, which it reads in place. For so little work,
// interleaving them first would take half as long again.
//
// Here lanes run along k. A stretch is what one vector load takes from a line, and each lane holds
// a word of it: eight codes under one scale. x is arranged in that order.

enum { STRETCH = LANES * WORD, STRETCH_BLOCKS = STRETCH / BLOCK, SIDE_BY_SIDE = 4 };

// A piece of x is a stretch.
static void arrange_along_k(char *to, int64_t stride, const float *x) {
  for (int k = 0; k < RUN; k += STRETCH, to += stride)
    for (int lane = 0; lane < LANES; lane++) UNROLL for (int code = 0; code < WORD; code++)
      ((float *)to)[along_k_x_at(code, lane)] = x[k + k_in_stretch(lane, code)];
}

// Add the first `blocks` blocks of a stretch of each line to its sums. Lines take turns, to hide
// each other's latency.
INLINE void add_stretch(Floats totals[], const uint8_t *const codes[], int64_t codes_at,
                        const uint8_t *const scales[], int64_t scales_at, const float *x,
                        int64_t blocks) {
  UNROLL for (int first = 0; first < SIDE_BY_SIDE; first += VECTORS) {
    Words words[VECTORS] = {0};
    Floats sums[VECTORS];
    UNROLL for (int i = 0; i < VECTORS; i++) {
      memcpy(&words[i], codes[first + i] + codes_at, blocks * BLOCK_BYTES);
      HOLD(words[i]);
    }
    UNROLL for (int turn = 0; turn < WORD; turn++) UNROLL for (int i = 0; i < VECTORS; i++) {
      const int code = turn % 4 * 2 + turn / 4;  // low nibbles first, since they share a lookup
      const Floats values = decode(words[i], code), xs = load(x + along_k_x_at(code, 0));
      sums[i] = turn ? multiply_add(values, xs, sums[i]) : values * xs;
    }
    UNROLL for (int i = 0; i < VECTORS; i++) {
      uint64_t bytes = 0;
      memcpy(&bytes, scales[first + i] + scales_at, blocks);
      const Floats spread = decode_scales(splat_pair(bytes), ALONG_K_SCALE_BYTES);
      totals[first + i] = multiply_add(sums[i], spread, totals[first + i]);
    }
  }
}

static void multiply_along_k(float *sums, const Panel *w, const void *arranged, int64_t rows) {
  const Lines *lines = w->lines;
  const int64_t pitch = lines->all->pitch, start = w->place.k / BLOCK;
  const int64_t blocks = ceil_div(w->depth, BLOCK), whole = blocks / STRETCH_BLOCKS;
  int64_t codes_at[LONGEST_SUM / STRETCH + 1];
  for (int64_t i = 0; i * STRETCH_BLOCKS < blocks; i++)
    codes_at[i] = offset(&lines->all->value_layout->columns, start + i * STRETCH_BLOCKS);
  ALIGNED float by_line[PANEL_LINES] = {0};
  for (int64_t first = 0; first < PANEL_LINES; first += SIDE_BY_SIDE) {
    const int64_t line = w->place.line + first;
    const uint8_t *codes[SIDE_BY_SIDE], *scales[SIDE_BY_SIDE];
    UNROLL for (int i = 0; i < SIDE_BY_SIDE; i++) {
      codes[i] = lines->codes + lines->code_starts[line + i];
      scales[i] = lines->scales + lines->scale_starts[line + i] + start;
    }
    // Both orders keep neighbouring lines together. So what comes next can be prefetched in the
    // order of its addresses, which memory serves best.
    int64_t ahead = ((lines->first + line) * pitch + most(SIDE_BY_SIDE * pitch, 8192)) / BLOCK;
    ahead += SIDE_BY_SIDE * start;
    Floats totals[SIDE_BY_SIDE] = {0};
    const float *x = arranged;
    for (int64_t i = 0; i < whole; i++, x += STRETCH, ahead += SIDE_BY_SIDE * STRETCH_BLOCKS) {
      UNROLL for (int byte = 0; byte < SIDE_BY_SIDE * STRETCH / 2; byte += CACHE_LINE)
        __builtin_prefetch(lines->codes + ahead * BLOCK_BYTES + byte);
      __builtin_prefetch(lines->scales + ahead);
      add_stretch(totals, codes, codes_at[i], scales, i * STRETCH_BLOCKS, x, STRETCH_BLOCKS);
    }
    if (blocks % STRETCH_BLOCKS)
      add_stretch(totals, codes, codes_at[whole], scales, whole * STRETCH_BLOCKS, x,
                  blocks % STRETCH_BLOCKS);
    add_totals(by_line + first, totals[0], totals[1], totals[2], totals[3]);
  }
  for (int line = 0; line < PANEL_LINES; line++)
    sums[line / LANES * LANES + LANE_OF_LINE[line % LANES]] += by_line[line];
}

static const Kernel along_k = {arrange_along_k, STRETCH, STRETCH * sizeof(float), multiply_along_k,
                               LONGEST_SUM, .reads_as_stored = true};
