// Operands as they are stored. Their layouts arrive with each call, so one binary serves them all.

// One dim of a layout: its fragments, finest first, with strides in bytes.
typedef struct {
  int64_t fragments, extents[MAX_FRAGMENTS], strides[MAX_FRAGMENTS];
} Dim;

typedef struct {
  int64_t type;  // FLOAT32, FLOAT16 or BFLOAT16, unless it holds codes or their scales
  int64_t base;  // where its first element lies
  Dim matrices, rows, columns;
} Operand;

static int64_t offset(const Dim *dim, uint32_t index) {
  int64_t sum = 0, f = 0;
  for (; f < dim->fragments - 1; index /= (uint32_t)dim->extents[f++])
    sum += index % (uint32_t)dim->extents[f] * dim->strides[f];
  return sum + index * dim->strides[f];
}

// Write `base` plus the offsets of `count` consecutive indices. It divides only once for each run
// of the finest fragment.
static void offsets(int64_t *to, int64_t base, const Dim *dim, uint32_t first, int64_t count) {
  const int64_t stride = dim->strides[0];
  const uint32_t extent = dim->extents[0];
  for (int64_t i = 0; i < count;) {
    const uint32_t index = first + i;
    const int64_t end = dim->fragments == 1 ? count : least(count, i + extent - index % extent);
    for (int64_t at = base + offset(dim, index); i < end; at += stride) to[i++] = at;
  }
}

INLINE int64_t row_start(const Operand *operand, uint32_t matrix, uint32_t row) {
  return operand->base + offset(&operand->matrices, matrix) + offset(&operand->rows, row);
}

// The stored weights. Floats have no scales. The columns of packed weights count blocks.
typedef struct {
  const uint8_t *values, *scales;
  const Operand *value_layout, *scale_layout;
  int64_t n, k;
  int64_t pitch;  // the values of a line, with its padding
  int64_t order;  // INTERLEAVED, IN_STRETCHES or OTHER_ORDER
} Weights;

_Static_assert(TASK_LINES <= RUN, "floats are read and written at most a RUN at once");

// Rounds to nearest, ties to even. A NaN must not be rounded up into another number.
INLINE void store_bfloats(void *to, Floats values) {
  const Bits bits = (Bits)values, is_nan = (Bits)(values != values);
  const Bits rounded = (bits + 0x7FFF + (bits >> 16 & 1)) >> 16;
  const Halves halves = __builtin_convertvector((rounded & ~is_nan) | (0x7FC0 & is_nan), Halves);
  memcpy(to, &halves, sizeof halves);
}

INLINE int64_t size_of(const Operand *operand) { return operand->type == FLOAT32 ? 4 : 2; }

// Whether whole vectors can go straight to and from the operand's own memory.
INLINE bool in_vectors(const Operand *operand, int64_t count) {
  const Dim *columns = &operand->columns;
  return columns->fragments == 1 && columns->strides[0] == size_of(operand) && count % LANES == 0;
}

INLINE void copy_float(char *to, const char *from, int64_t size) {
  size == 4 ? memcpy(to, from, 4) : memcpy(to, from, 2);
}

// Read some columns of one row as float32, with zeros up to the end of a vector.
static void read_floats(float *to, const Operand *operand, const char *row, uint32_t first,
                        int64_t count) {
  const int64_t type = operand->type, size = size_of(operand);
  ALIGNED char gathered[4 * RUN];
  const char *from = gathered;
  if (in_vectors(operand, count)) {
    from = row + first * size;
  } else {
    int64_t at[RUN];
    offsets(at, 0, &operand->columns, first, count);
    for (int64_t i = 0; i < count; i++) copy_float(gathered + i * size, row + at[i], size);
    memset(gathered + count * size, 0, (round_up(count, LANES) - count) * size);
  }
  for (int64_t i = 0; i < count; i += LANES, from += LANES * size) {
    if (type == FLOAT32) store(to + i, load(from));
    if (type == FLOAT16) store(to + i, load_halves(from));
    if (type == BFLOAT16) store(to + i, load_bfloats(from));
  }
}

static void write_floats(const Operand *operand, char *row, uint32_t first, int64_t count,
                         const float *from) {
  const int64_t type = operand->type, size = size_of(operand);
  const bool direct = in_vectors(operand, count);
  ALIGNED char rounded[4 * RUN];
  char *to = direct ? row + first * size : rounded;
  for (int64_t i = 0; i < count; i += LANES, to += LANES * size) {
    if (type == FLOAT32) store(to, load(from + i));
    if (type == FLOAT16) store_halves(to, load(from + i));
    if (type == BFLOAT16) store_bfloats(to, load(from + i));
  }
  if (direct) return;
  int64_t at[RUN];
  offsets(at, 0, &operand->columns, first, count);
  for (int64_t i = 0; i < count; i++) copy_float(row + at[i], rounded + i * size, size);
}
