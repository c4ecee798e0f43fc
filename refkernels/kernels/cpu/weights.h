// Some lines of the weights, as both kernels read them: a step of k at a time, in one vector.

enum { STEP_BLOCKS = STEP / BLOCK, BLOCK_BYTES = BLOCK / 2, STEP_BYTES = STEP / 2 };
enum { COPY_AHEAD = 32 };  // lines between a prefetch and its copy

// Bytes from the start of a line's codes, and from the start of its scales.
typedef struct {
  int64_t codes, scales;
} Step;

// The stored weights. The columns of their layouts count blocks.
typedef struct {
  const uint8_t *codes, *scales;
  const Operand *code_layout, *scale_layout;
  int64_t k, pitch;     // a line's values, without and with its padding
  bool in_steps;        // whether each step's codes lie together, and its scales too
  Step *steps, reach;   // where each step lies, and how far a line's loads go
  Step *copied_steps;   // where each lies in a line that was copied
} Weights;

typedef struct {
  int64_t count, k, pitch;
  int64_t codes[TASK_LINES], scales[TASK_LINES];  // the address at which each line starts
  const Step *steps;
} Lines;

INLINE const uint8_t *at_address(int64_t address) { return (const uint8_t *)address; }

INLINE Words load_codes(const Lines *w, int line, Step step) {
  Words words = load_words(at_address(w->codes[line] + step.codes));
  HOLD(words);
  return words;
}

INLINE Floats load_scales(const Lines *w, int line, Step step) {
  uint64_t stored = 0;
  memcpy(&stored, at_address(w->scales[line] + step.scales), STEP_BLOCKS);
  return E4M3_SCALES ? e4m3_scales(stored) : e8m0_scales(stored);
}

// Fill in the two tables of steps, for which `room` has space, and the reach.
static void find_steps(Weights *w, Step *room) {
  const int64_t steps = ceil_div(w->k, STEP);
  w->steps = room, w->copied_steps = room + steps, w->reach = (Step){0, 0};
  for (int64_t i = 0; i < steps; i++) {
    w->steps[i].codes = offset(&w->code_layout->columns, i * STEP_BLOCKS);
    w->steps[i].scales = offset(&w->scale_layout->columns, i * STEP_BLOCKS);
    w->reach.codes = most(w->reach.codes, w->steps[i].codes + STEP_BYTES);
    w->reach.scales = most(w->reach.scales, w->steps[i].scales + STEP_BLOCKS);
    w->copied_steps[i] = (Step){i * STEP_BYTES, i * STEP_BLOCKS};
  }
}

// Point at the starts of some lines. Counts those in front whose loads stay inside the buffer.
// A last step that is not whole runs on into another line, whose values then meet zeros in x.
static int64_t point_at(int64_t starts[], const uint8_t *buffer, const Operand *layout,
                        int64_t matrix, int64_t first, int64_t count, int64_t reach) {
  const int64_t base = (int64_t)buffer + layout->base + offset(&layout->matrices, matrix);
  const int64_t limit = (int64_t)buffer + layout->end - reach;
  if (offsets(starts, base, &layout->rows, first, count) <= limit) return count;
  int64_t inside = 0;
  while (starts[inside] <= limit) inside++;
  return inside;
}

INLINE int64_t room_for_copies(int64_t k) {
  return TASK_LINES * ceil_div(k, STEP) * (STEP_BYTES + STEP_BLOCKS);
}

// Copy the `size` bytes of each block of some lines to `room`, and point at the copies.
INLINE void copy_blocks(int64_t starts[], int64_t count, const Weights *w, const Dim *columns,
                        const int size, uint8_t *room) {
  const int64_t blocks = ceil_div(w->k, BLOCK), pitch = round_up(blocks, STEP_BLOCKS) * size;
  const bool together = columns->fragments == 1 && columns->strides[0] == size;
  for (int64_t first = 0; first < blocks; first += MAX_RUN) {
    const int64_t run = least(MAX_RUN, blocks - first);
    const int64_t ahead = starts[0] + (COPY_AHEAD * w->pitch / BLOCK + first * count) * size;
    int64_t at[MAX_RUN];
    offsets(at, 0, columns, first, run);
    for (int64_t line = 0; line < count; line++) {
      const uint8_t *from = at_address(starts[line]);
      uint8_t *to = room + line * pitch + first * size;
      for (int64_t i = 0; i < run * size; i += CACHE_LINE)
        __builtin_prefetch(at_address(ahead + line * run * size + i), 0, 2);
      if (together)
        memcpy(to, from + at[0], run * size);
      else
        for (int64_t i = 0; i < run; i++) memcpy(to + i * size, from + at[i], size);
    }
  }
  for (int64_t line = 0; line < count; line++) {
    memset(room + line * pitch + blocks * size, 0, pitch - blocks * size);
    starts[line] = (int64_t)(room + line * pitch);
  }
}

// Make each line whole steps in rows order.
static void copy_lines(Lines *lines, const Weights *w, uint8_t *room) {
  uint8_t *scales = room + TASK_LINES * ceil_div(w->k, STEP) * STEP_BYTES;
  copy_blocks(lines->codes, lines->count, w, &w->code_layout->columns, BLOCK_BYTES, room);
  copy_blocks(lines->scales, lines->count, w, &w->scale_layout->columns, 1, scales);
  lines->steps = w->copied_steps;
}

// Take up to `count` lines, for a kernel that works on `together` of them at once. They are read in
// place, unless their tiles are shorter than a step or a load would pass the end of a buffer.
static void take_lines(Lines *lines, const Weights *w, int64_t matrix, int64_t first, int64_t count,
                       int together, uint8_t *room) {
  const int64_t inside = least(
      point_at(lines->codes, w->codes, w->code_layout, matrix, first, count, w->reach.codes),
      point_at(lines->scales, w->scales, w->scale_layout, matrix, first, count, w->reach.scales));
  const int64_t in_place = inside == count ? count : inside / together * together;
  lines->count = count, lines->k = w->k, lines->pitch = w->pitch, lines->steps = w->steps;
  if (w->in_steps && in_place)
    lines->count = in_place;
  else
    copy_lines(lines, w, room);
  // What a kernel makes of these repeats is never written to y.
  for (int line = lines->count; line % together; line++)
    lines->codes[line] = lines->codes[0], lines->scales[line] = lines->scales[0];
}

// Rows order and tile order both keep neighbouring lines together. So whichever way a kernel walks
// them, the next ones can be prefetched in the order of their addresses, which memory serves best.
typedef struct {
  const uint8_t *codes, *scales;
} Ahead;

typedef enum { FIRST_LEVEL, SECOND_LEVEL } Cache;

INLINE Ahead ahead_of(const Lines *w, int line, int64_t weights) {
  const int64_t start = line * w->pitch + weights;
  return (Ahead){at_address(w->codes[0] + start / 2), at_address(w->scales[0] + start / BLOCK)};
}

INLINE void prefetch_bytes(const uint8_t **from, const int bytes, const Cache cache) {
  UNROLL for (int i = 0; i < bytes; i += CACHE_LINE) {
    if (cache == FIRST_LEVEL) __builtin_prefetch(*from + i, 0, 3);
    if (cache == SECOND_LEVEL) __builtin_prefetch(*from + i, 0, 2);
  }
  *from += bytes;
}

INLINE void prefetch(Ahead *ahead, const int weights, const Cache cache) {
  prefetch_bytes(&ahead->codes, weights / 2, cache);
  prefetch_bytes(&ahead->scales, weights / BLOCK, cache);
}
