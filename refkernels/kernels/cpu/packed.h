// NVFP4 and MXFP4 weights as the kernels read them: in interleaved order, a panel at a time.
//
// A vector lane is a line. A step is 16 values of k, which are two words of a lane under one scale.
// Weights in any other order are copied to interleaved order first, a span of k at a time.

enum {
  BLOCK_BYTES = BLOCK / 2,
  BLOCK_STEPS = BLOCK / STEP,
  SPAN = 32768 / PANEL_LINES,  // so that a panel's codes take 16 KB
  SPAN_BLOCKS = SPAN / BLOCK,
};

// The lines of one task, and the room in which they may be copied.
typedef struct {
  const Weights *all;
  const uint8_t *codes, *scales;  // of their matrix
  int64_t first;
  uint8_t *room;
  int64_t code_starts[TASK_LINES], scale_starts[TASK_LINES];  // unless all are interleaved
} Lines;

// A kernel reads a panel's first step, and then moves the panel on.
struct Panel {
  const uint8_t *codes, *scales;
  const uint8_t *next_codes, *next_scales;  // of a panel that is to be prefetched
  int64_t group_blocks;                     // from one group of interleaved lines to the next
  int64_t half_bytes;                       // of one group's codes
  int64_t depth;                            // the values of k that are left
  bool second_step;                         // of a block that has two
  const Lines *lines;                       // for a kernel that reads them as they are stored
  Place place;
};

// Where the first block of one of the panel's lines lies, counted in blocks.
INLINE int64_t place_of(const Panel *w, unsigned line) {
  return line / GROUP_LINES * w->group_blocks + block_at(line % GROUP_LINES, 0);
}

// Load the step of the lines of vector `v`. A loaded quad (128 bits) holds whole blocks, so their
// words are sorted into lanes.
INLINE void load_step(Words words[2], const Panel *w, int v) {
  const uint8_t *from = w->codes + place_of(w, v * LANES) * BLOCK_BYTES;
  Words loaded[2 * BLOCK_STEPS];
  UNROLL for (int i = 0; i < 2 * BLOCK_STEPS; i++) {
    loaded[i] = (Words)load(from + i * sizeof(Words));
    HOLD(loaded[i]);
  }
  UNROLL for (int i = 0; i < 2 * (BLOCK_STEPS - 1); i++) {
    const Words a = loaded[2 * i], b = loaded[2 * i + 1];
    loaded[i] = w->second_step ? high_lanes(a, b) : low_lanes(a, b);
  }
  words[0] = even_lanes(loaded[0], loaded[1]);
  words[1] = odd_lanes(loaded[0], loaded[1]);
}

INLINE Floats load_scales(const Panel *w, int v) {
  return decode_scales(load_scale_bytes(w->scales + place_of(w, v * LANES)), SCALE_BYTES);
}

// Move on by a step, and prefetch as much: two cache lines for each group of lines. Several streams
// get more from memory than one, so a panel of a single group is prefetched in two halves.
INLINE void next_step(Panel *w) {
  const bool in_halves = PANEL_LINES == GROUP_LINES;
  UNROLL for (int line = 0; line < PANEL_LINES; line += GROUP_LINES) {
    const uint8_t *codes = w->next_codes + place_of(w, line) * BLOCK_BYTES;
    __builtin_prefetch(codes);
    __builtin_prefetch(codes + (in_halves ? w->half_bytes : CACHE_LINE));
    __builtin_prefetch(w->next_scales + place_of(w, line));
  }
  w->next_codes += in_halves ? CACHE_LINE : 2 * CACHE_LINE;
  w->next_scales += GROUP_LINES / BLOCK_STEPS, w->depth -= STEP;
  if (BLOCK_STEPS == 2 && (w->second_step = !w->second_step)) return;
  w->codes += block_at(0, 1) * BLOCK_BYTES, w->scales += block_at(0, 1);
}

INLINE int64_t room_for_lines(int64_t pitch) {
  return TASK_LINES * (pitch / BLOCK) * (BLOCK_BYTES + 1);
}

INLINE bool is_in_place(const Lines *lines, int64_t line) {
  const int64_t stored_lines = round_up(lines->all->n, GROUP_LINES);
  return lines->all->order == INTERLEAVED && lines->first + line + PANEL_LINES <= stored_lines;
}

// Take `count` lines of one matrix. The last one stands in for those that its panel lacks.
static void take_lines(Lines *lines, const Weights *w, int64_t matrix, int64_t first, int64_t count,
                       uint8_t *room) {
  lines->all = w, lines->first = first, lines->room = room;
  lines->codes = w->values + row_start(w->value_layout, matrix, 0);
  lines->scales = w->scales + row_start(w->scale_layout, matrix, 0);
  if (is_in_place(lines, round_up(count, PANEL_LINES) - PANEL_LINES)) return;
  offsets(lines->code_starts, 0, &w->value_layout->rows, first, count);
  offsets(lines->scale_starts, 0, &w->scale_layout->rows, first, count);
  for (int64_t i = count; i % PANEL_LINES; i++) {
    lines->code_starts[i] = lines->code_starts[i - 1];
    lines->scale_starts[i] = lines->scale_starts[i - 1];
  }
}

// How many blocks before a line's value k there are in interleaved order.
INLINE int64_t blocks_before(const Lines *lines, int64_t line, int64_t k) {
  return line * (lines->all->pitch / BLOCK) + block_at(0, k / BLOCK);
}

INLINE uint8_t *copied_codes(const Lines *lines, int64_t line, int64_t k) {
  return lines->room + blocks_before(lines, line, k % SPAN) * BLOCK_BYTES;
}

INLINE uint8_t *copied_scales(const Lines *lines, int64_t line, int64_t k) {
  return copied_codes(lines, TASK_LINES, 0) + blocks_before(lines, line, k % SPAN);
}

typedef uint8_t Quad __attribute__((vector_size(16)));

// Alternate the items of two quads. An item has `size` bytes: 1 or 8.
INLINE void zip(Quad to[2], Quad a, Quad b, const int size) {
  typedef uint64_t Pair __attribute__((vector_size(16)));
  to[0] = size == 8 ? (Quad)SHUFFLE((Pair)a, (Pair)b, 0, 2)
                    : SHUFFLE(a, b, 0, 16, 1, 17, 2, 18, 3, 19, 4, 20, 5, 21, 6, 22, 7, 23);
  to[1] = size == 8 ? (Quad)SHUFFLE((Pair)a, (Pair)b, 1, 3)
                    : SHUFFLE(a, b, 8, 24, 9, 25, 10, 26, 11, 27, 12, 28, 13, 29, 14, 30, 15, 31);
}

// Interleave a group's blocks of `size` bytes. Where a quad of them lies `together` in each line,
// squares of `side` lines by `side` blocks are transposed, by rounds of perfect shuffles.
INLINE void copy_blocks(uint8_t *to, const uint8_t *const lines[], const int64_t at[],
                        int64_t count, const int size, bool together) {
  const int side = sizeof(Quad) / size, rounds = __builtin_ctz(side);
  int64_t block = 0;
  for (; together && block + side <= count; block += side) {
    Quad quads[5][GROUP_LINES];
    UNROLL for (int i = 0; i < GROUP_LINES; i++) memcpy(&quads[0][i], lines[i] + at[block], 16);
    UNROLL for (int round = 0; round < rounds; round++)
      UNROLL for (int i = 0; i < GROUP_LINES; i += 2) {
        const Quad *from = &quads[round][i / side * side + i % side / 2];
        zip(&quads[round + 1][i], from[0], from[side / 2], size);
      }
    UNROLL for (int b = 0; b < side; b++) UNROLL for (int i = 0; i < GROUP_LINES; i += side)
      memcpy(to + (block_at(0, block) + block_at(i, b)) * size, &quads[rounds][i + b], 16);
  }
  for (; block < count; block++) {
    uint8_t *group = to + block_at(0, block) * size;
    const int64_t from = at[block];
    UNROLL for (int line = 0; line < GROUP_LINES; line++)
      memcpy(group + block_at(line, 0) * size, lines[line] + from, size);
  }
}

// Make a span of one panel readable. `slot` is the line of the room at which a copy would start.
static void prepare_span(const Lines *lines, int64_t line, int64_t slot, int64_t k) {
  if (is_in_place(lines, line)) return;
  const Weights *w = lines->all;
  const int64_t count = ceil_div(least(SPAN, w->k - k), BLOCK);
  int64_t codes_at[SPAN_BLOCKS], scales_at[SPAN_BLOCKS];
  offsets(codes_at, 0, &w->value_layout->columns, k / BLOCK, count);
  offsets(scales_at, 0, &w->scale_layout->columns, k / BLOCK, count);
  for (int64_t group = 0; group < PANEL_LINES; group += GROUP_LINES) {
    const uint8_t *starts[GROUP_LINES];
    uint8_t *to = copied_codes(lines, slot + group, k);
    for (int i = 0; i < GROUP_LINES; i++)
      starts[i] = lines->codes + lines->code_starts[line + group + i];
    copy_blocks(to, starts, codes_at, count, BLOCK_BYTES, w->order == IN_STRETCHES);

    to = copied_scales(lines, slot + group, k);
    for (int i = 0; i < GROUP_LINES; i++)
      starts[i] = lines->scales + lines->scale_starts[line + group + i];
    copy_blocks(to, starts, scales_at, count, 1, w->order == IN_STRETCHES);
  }
}

// The panel at `here`. It prefetches the one at `next`, which is multiplied after it. Lines that
// are copied need their whole span at once, so they prefetch the next `sweep` lines instead. Rows
// order and tile order keep those in the same stretch of memory as interleaved order does.
INLINE Panel find_panel(const Lines *lines, Place here, Place next, int64_t sweep, int64_t depth) {
  if (lines->all->order != INTERLEAVED) next = (Place){here.line + sweep, here.k};
  const int64_t at = blocks_before(lines, lines->first + here.line, here.k);
  const int64_t ahead = blocks_before(lines, lines->first + next.line, next.k);
  const bool in_place = is_in_place(lines, here.line);
  return (Panel){
      .codes = in_place ? lines->codes + at * BLOCK_BYTES : copied_codes(lines, here.slot, here.k),
      .scales = in_place ? lines->scales + at : copied_scales(lines, here.slot, here.k),
      .next_codes = lines->codes + ahead * BLOCK_BYTES,
      .next_scales = lines->scales + ahead,
      .group_blocks = blocks_before(lines, GROUP_LINES, 0),
      .half_bytes = GROUP_LINES * depth / 4,
      .depth = depth,
      .lines = lines,
      .place = here,
  };
}

// One step of one line, for the few sums that need float64.
static void read_weights(double values[STEP], const Lines *lines, int64_t line, int64_t k) {
  const Operand *codes = lines->all->value_layout, *scales = lines->all->scale_layout;
  const uint8_t *bytes = lines->codes + offset(&codes->rows, lines->first + line) +
                         offset(&codes->columns, k / BLOCK) + k % BLOCK / 2;
  const uint8_t stored = lines->scales[offset(&scales->rows, lines->first + line) +
                                       offset(&scales->columns, k / BLOCK)];
  const double scale = decode_scales((Words)splat_bits(stored * 0x01010101u), SCALE_BYTES)[0];
  for (int i = 0; i < STEP; i++) values[i] = CODE_VALUES[bytes[i / 2] >> i % 2 * 4 & 15] * scale;
}
