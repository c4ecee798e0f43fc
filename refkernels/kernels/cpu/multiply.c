// The entry point. It sorts rows into groups that meet the same weights, arranges x for them, and
// shares out tasks: some lines for one group. A result has one writer and one order of sums, so
// its bits do not depend on the threads.

// What a plan fixes. job.py fills it in.
typedef struct {
  int64_t matrices, m, n, k, pitch, order;
  int64_t divides, accumulate;
  int64_t group_rows;               // the most in one group
  int64_t most_rows[KERNEL_COUNT];  // a group takes the first of KERNELS that has room for it
  Operand x, values, scales, tensor_scale, bias, y;
} Job;

typedef struct {
  int64_t matrix, first, rows;  // `first` counts among the rows of its pass
  const Kernel *kernel;
} Group;

// See threads.c.
typedef void Task(void *context, int64_t task, int64_t thread);
typedef void Share(Task *run, void *context, int64_t tasks, int64_t threads);

// What each call passes. `scales`, `tensor_scale`, `bias` and `ids` may be null.
typedef struct {
  const Job *job;
  const uint8_t *values, *scales;
  const char *tensor_scale;
  const uint32_t *ids;  // the expert of each row
  Share *share;
  const char *x, *bias;
  char *y;
  int64_t threads;
} Arguments;

// A pass is as many groups as there is room to arrange.
typedef struct {
  int64_t group_count, row_count, task_lines;
  Group groups[PASS_ROWS];
  uint32_t rows[PASS_ROWS];
} Pass;

typedef struct {
  Arguments given;
  Weights weights;
  Pass *pass;
  char *arranged;    // x, one group after another
  char *per_thread;  // `sum_count` sums, as many totals, and room for copied lines
  int64_t row_bytes, thread_bytes, sum_count;
} Call;

enum {
  FLOATS_WORTH_A_THREAD = 8192,
  TASKS_A_THREAD = 8,
  CACHED_X_BYTES = 512 * 1024,  // up to here, x is taken to stay in the second-level cache
};

INLINE char *arranged_for(const Call *call, const Group *group) {
  return call->arranged + group->first * call->row_bytes;
}

// The bytes that this many values of a row take when they are arranged.
INLINE int64_t arranged_bytes(const Kernel *kernel, int64_t values) {
  return values / kernel->piece * kernel->piece_bytes;
}

INLINE void copy_pieces(char *to, int64_t stride, const float *x, int64_t piece) {
  for (const float *end = x + RUN; x < end; x += piece, to += stride)
    for (int64_t i = 0; i < piece; i += LANES) store((float *)to + i, load(x + i));
}

static void arrange_row(void *context, int64_t row, int64_t thread) {
  const Call *call = context;
  const Job *job = call->given.job;
  const Group *group = call->pass->groups;
  while (row >= group->first + group->rows) group++;
  const Kernel *kernel = group->kernel;
  const char *from = call->given.x + row_start(&job->x, group->matrix, call->pass->rows[row]);
  char *to = arranged_for(call, group) + (row - group->first) * kernel->piece_bytes;
  const int64_t stride = group->rows * kernel->piece_bytes, pieces = RUN / kernel->piece;
  for (int64_t start = 0; start < job->k; start += RUN, to += pieces * stride) {
    const int64_t count = least(RUN, job->k - start);
    ALIGNED float run[RUN];
    read_floats(run, &job->x, from, start, count);
    if (count < RUN) memset(run + count, 0, (RUN - count) * sizeof *run);
    for (int i = 0; i < RUN; i += LANES) store(run + i, load(run + i) * X_UNIT);
    if (kernel->arrange)
      kernel->arrange(to, stride, run);
    else
      copy_pieces(to, stride, run, kernel->piece);
  }
}

// Add `count` floats to others, and leave the rounding errors in their place: Kahan's summation.
static void move_sums(float *to, float *from, int64_t count) {
  for (int64_t i = 0; i < count; i += LANES) {
    const Floats before = load(to + i), added = load(from + i), after = before + added;
    store(to + i, after);
    store(from + i, added - (after - before));
  }
}

// Multiply a sweep: the panels from line `first` up to `end`, which all meet one part of x before
// k moves on. Their sums lie one panel after another.
static void multiply_sweep(float *sums, float *totals, const Lines *lines, int64_t first,
                           int64_t end, const Group *group, const char *x) {
  const Kernel *kernel = group->kernel;
  const int64_t k = lines->all->k, rows = group->rows, sweep = end - first;
  const int64_t x_bytes = rows * arranged_bytes(kernel, kernel->depth);
  memset(sums, 0, rows * sweep * sizeof *sums);
  if (k > LONGEST_SUM) memset(totals, 0, rows * sweep * sizeof *totals);
  for (int64_t start = 0; start < k; start += kernel->depth, x += x_bytes) {
    if (start && start % LONGEST_SUM == 0) move_sums(totals, sums, rows * sweep);
    const int64_t depth = least(kernel->depth, k - start);
    for (int64_t line = first; line < end; line += PANEL_LINES) {
      const Place here = {line, start, line - first};
      Place next = {line + PANEL_LINES, start};
      if (next.line == end) next = start + depth < k ? (Place){first, start + depth} : (Place){end};
      if (start % SPAN == 0 && !kernel->reads_as_stored)
        prepare_span(lines, line, here.slot, start);
      const Panel panel = find_panel(lines, here, next, sweep, depth);
      kernel->multiply(sums + here.slot * rows, &panel, x, rows);
    }
  }
  if (k > LONGEST_SUM) move_sums(sums, totals, rows * sweep);
}

static void read_tensor_scales(float *factors, const Call *call, int64_t matrix, int64_t first,
                               int64_t count) {
  const Operand *layout = &call->given.job->tensor_scale;
  const char *stored = call->given.tensor_scale;
  if (stored) stored += row_start(layout, matrix, 0);
  const Floats shared = splat(stored ? *(const float *)stored : 1);
  for (int64_t i = 0; i < count; i += LANES) store(factors + i, shared);
  if (stored && (layout->columns.fragments > 1 || layout->columns.strides[0]))
    read_floats(factors, layout, stored, first, count);
}

static void write_results(const Call *call, const Group *group, const float *sums,
                          const Lines *lines, int64_t count) {
  const Job *job = call->given.job;
  ALIGNED float factors[TASK_LINES], bias[TASK_LINES], held[TASK_LINES], results[TASK_LINES];
  read_tensor_scales(factors, call, group->matrix, lines->first, count);
  Row row = {&job->x, NULL, lines, count, job->divides, factors};
  row.added[0] = call->given.bias ? bias : NULL, row.added[1] = job->accumulate ? held : NULL;
  for (int64_t r = 0; r < group->rows; r++) {
    const uint32_t index = call->pass->rows[group->first + r];
    char *y = call->given.y + row_start(&job->y, group->matrix, index);
    row.x = call->given.x + row_start(&job->x, group->matrix, index);
    if (call->given.bias) {
      const char *stored = call->given.bias + row_start(&job->bias, group->matrix, index);
      read_floats(bias, &job->bias, stored, lines->first, count);
    }
    if (job->accumulate) read_floats(held, &job->y, y, lines->first, count);
    find_results(results, sums + sum_at(r, 0), sum_at(group->rows, 0), &row);
    write_floats(&job->y, y, lines->first, count, results);
  }
}

static void multiply_lines(void *context, int64_t task, int64_t thread) {
  const Call *call = context;
  const int64_t n = call->weights.n, task_lines = call->pass->task_lines;
  const int64_t tasks_a_group = ceil_div(n, task_lines);
  const Group *group = call->pass->groups + task / tasks_a_group;
  const int64_t first = task % tasks_a_group * task_lines, count = least(task_lines, n - first);
  float *sums = (float *)(call->per_thread + thread * call->thread_bytes);
  float *totals = sums + call->sum_count;
  uint8_t *room = (uint8_t *)(totals + call->sum_count);
  Lines lines;
  take_lines(&lines, &call->weights, group->matrix, first, count, room);
  const int64_t x_bytes = group->rows * arranged_bytes(group->kernel, call->weights.k);
  const int64_t sweep = x_bytes <= CACHED_X_BYTES ? PANEL_LINES : round_up(count, PANEL_LINES);
  for (int64_t line = 0; line < count; line += sweep)
    multiply_sweep(sums + line * group->rows, totals, &lines, line, line + sweep, group,
                   arranged_for(call, group));
  write_results(call, group, sums, &lines, count);
}

static void run_pass(Call *call) {
  Pass *pass = call->pass;
  Share *share = call->given.share;
  const int64_t n = call->given.job->n, k = call->given.job->k, threads = call->given.threads;
  const int64_t worth = ceil_div(pass->row_count * k, FLOATS_WORTH_A_THREAD);
  share(arrange_row, call, pass->row_count, least(threads, worth));
  const int64_t even = threads > 1 ? ceil_div(pass->group_count * n, TASKS_A_THREAD * threads)
                                   : TASK_LINES;
  pass->task_lines = least(TASK_LINES, most(even / PANEL_LINES, 1) * PANEL_LINES);
  share(multiply_lines, call, pass->group_count * ceil_div(n, pass->task_lines), threads);
  pass->group_count = pass->row_count = 0;
}

// Queue one matrix's rows, in groups of nearly one size: those listed, or else the first `count`.
static void add_rows(Call *call, int64_t matrix, const uint32_t *listed, int64_t count) {
  Pass *pass = call->pass;
  const Job *job = call->given.job;
  for (int64_t done = 0; done < count;) {
    const int64_t groups = ceil_div(count - done, job->group_rows);
    const int64_t rows = ceil_div(count - done, groups);
    int64_t kernel = 0;
    while (rows > job->most_rows[kernel]) kernel++;
    if (pass->row_count + rows > PASS_ROWS) run_pass(call);
    pass->groups[pass->group_count++] = (Group){matrix, pass->row_count, rows, KERNELS[kernel]};
    for (int64_t i = 0; i < rows; i++, done++)
      pass->rows[pass->row_count++] = listed ? listed[done] : done;
  }
}

static void write_zeros(const Call *call, int64_t row) {
  static const float zeros[RUN];
  const Job *job = call->given.job;
  char *y = call->given.y + row_start(&job->y, 0, row);
  for (int64_t first = 0; first < job->n; first += RUN)
    write_floats(&job->y, y, first, least(RUN, job->n - first), zeros);
}

// Queue each expert's rows, by a counting sort. A row whose id is out of range gets zeros.
static void add_routed_rows(Call *call, uint32_t *sorted) {
  const uint32_t *ids = call->given.ids;
  const int64_t m = call->given.job->m, experts = call->given.job->matrices;
  uint32_t *next = memset(sorted + m, 0, (experts + 1) * sizeof *next);
  for (int64_t row = 0; row < m; row++)
    if (ids[row] < experts) next[ids[row] + 1]++;
  for (int64_t e = 0; e < experts; e++) next[e + 1] += next[e];
  for (int64_t row = 0; row < m; row++) {
    if (ids[row] < experts)
      sorted[next[ids[row]]++] = row;
    else
      write_zeros(call, row);
  }
  for (int64_t e = 0, start = 0; e < experts; start = next[e++])
    add_rows(call, e, sorted + start, next[e] - start);
}

// Returns 0, or the bytes of scratch memory that could not be had. They do not depend on n.
int64_t multiply(const void *arguments) {
  Pass pass;
  pass.group_count = pass.row_count = 0;
  Call call = {.pass = &pass};
  const Arguments *given = memcpy(&call.given, arguments, sizeof call.given);
  const Job *job = given->job;
  call.weights = (Weights){given->values, given->scales, &job->values, &job->scales,
                           job->n,        job->k,        job->pitch,   job->order};

  const int64_t rows = least(PASS_ROWS, given->ids ? job->m : job->m * job->matrices);
  for (int i = 0; i < KERNEL_COUNT; i++)
    call.row_bytes = most(call.row_bytes, arranged_bytes(KERNELS[i], round_up(job->k, RUN)));
  call.sum_count = rows * TASK_LINES;
  call.thread_bytes = 2 * call.sum_count * sizeof(float) + room_for_lines(job->pitch);
  const int64_t x_bytes = rows * call.row_bytes, work_bytes = given->threads * call.thread_bytes;
  const int64_t sorted_bytes = given->ids ? (job->m + job->matrices + 1) * sizeof(uint32_t) : 0;
  const int64_t bytes = CACHE_LINE + work_bytes + x_bytes + sorted_bytes;
  char *scratch = malloc(bytes);
  if (!scratch) return bytes;
  call.per_thread = scratch + -(uintptr_t)scratch % CACHE_LINE;
  call.arranged = call.per_thread + work_bytes;

  if (given->ids)
    add_routed_rows(&call, (uint32_t *)(call.arranged + x_bytes));
  else
    for (int64_t i = 0; i < job->matrices; i++) add_rows(&call, i, NULL, job->m);
  if (pass.row_count) run_pass(&call);
  free(scratch);
  return 0;
}
