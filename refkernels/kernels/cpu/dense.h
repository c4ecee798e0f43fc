// float16 and bfloat16 weights as their kernel reads them: in place, with each line's values
// together. packed.h says what each of these names is for.

enum { SPAN = 128 * LANES };

struct Panel {
  const uint16_t *values;
  int64_t line_stride, lines, depth, type;
};

typedef struct {
  const Weights *all;
  const uint8_t *values;  // of their matrix
  int64_t first;
} Lines;

INLINE int64_t room_for_lines(int64_t pitch) { return 0; }

INLINE void take_lines(Lines *lines, const Weights *w, int64_t matrix, int64_t first, int64_t count,
                       uint8_t *room) {
  *lines = (Lines){w, w->values + row_start(w->value_layout, matrix, 0), first};
}

INLINE void prepare_span(const Lines *lines, int64_t line, int64_t slot, int64_t k) {}

INLINE Panel find_panel(const Lines *lines, Place here, Place next, int64_t sweep, int64_t depth) {
  const Operand *layout = lines->all->value_layout;
  const int64_t line = lines->first + here.line, stride = layout->rows.strides[0] / 2;
  const uint16_t *values = (const uint16_t *)lines->values + line * stride + here.k;
  return (Panel){values, stride, least(PANEL_LINES, lines->all->n - line), depth, layout->type};
}

static void read_weights(double values[STEP], const Lines *lines, int64_t line, int64_t k) {
  const Operand *layout = lines->all->value_layout;
  const char *start = (const char *)lines->values + offset(&layout->rows, lines->first + line);
  float floats[STEP] = {0};
  read_floats(floats, layout, start, k, least(STEP, lines->all->k - k));
  for (int i = 0; i < STEP; i++) values[i] = floats[i];
}
