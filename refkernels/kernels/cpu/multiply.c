// The entry point. It sorts rows into groups that meet the same weights, arranges x for them, and
// shares out tasks: some lines for one group. A result has one writer and one order of sums, so
// its bits do not depend on the threads.

// What a plan fixes. job.py fills it in.
typedef struct {
  int64_t matrices, m, n, k, pitch;
  int64_t group_rows;  // the most in one group
  int64_t few_rows;    // a group with more takes the many-rows kernel
  int64_t in_steps, divides, accumulate;
  Operand x, codes, scales, tensor_scale, bias, y;
} Job;

typedef struct {
  int64_t matrix, first, rows;  // `first` counts among the rows of its pass
} Group;

// See threads.c.
typedef void Task(void *context, int64_t task, int64_t thread);
typedef void Share(Task *run, void *context, int64_t tasks, int64_t threads);

// A pass is as many groups as there is room to arrange.
typedef struct {
  int64_t group_count, row_count, task_lines;
  Group groups[PASS_ROWS];
  uint32_t rows[PASS_ROWS];
} Pass;

typedef struct {
  const Job *job;
  const char *x, *tensor_scale, *bias;
  char *y;
  Weights weights;
  Share *share;
  int64_t threads;
  Pass *pass;
  float *arranged;                // x as float32, by groups, then runs of k, then rows
  char *own;                      // each thread's sums, then its room for copied lines
  int64_t sums_bytes, own_bytes;  // of one thread
} Call;

enum { FLOATS_WORTH_A_THREAD = 32768, TASKS_A_THREAD = 4 };

INLINE bool is_few(const Call *call, const Group *group) {
  return group->rows <= call->job->few_rows;
}

INLINE float *arranged_for(const Call *call, const Group *group) {
  return call->arranged + group->first * round_up(call->job->k, DEPTH);
}

static void arrange_row(void *context, int64_t row, int64_t thread) {
  const Call *call = context;
  const Job *job = call->job;
  const Group *group = call->pass->groups;
  while (row >= group->first + group->rows) group++;
  const int64_t run = is_few(call, group) ? STEP : DEPTH;
  const char *from = call->x + row_start(&job->x, group->matrix, call->pass->rows[row]);
  float *to = arranged_for(call, group) + (row - group->first) * run;
  for (int64_t start = 0; start < job->k; start += run, to += group->rows * run) {
    const int64_t count = least(run, job->k - start);
    ALIGNED float step[STEP];
    float *in_order = is_few(call, group) ? step : to;
    read_floats(in_order, &job->x, from, start, count);
    if (count < run) memset(in_order + count, 0, (run - count) * sizeof(float));
    if (is_few(call, group)) arrange_step(to, in_order);
  }
}

static void add_floats(float *sums, const Operand *operand, const char *row, int64_t first,
                       int64_t count) {
  ALIGNED float added[TASK_LINES];
  read_floats(added, operand, row, first, count);
  for (int64_t i = 0; i < count; i += LANES) store(sums + i, load(sums + i) + load(added + i));
}

// Apply the tensor scale, add the bias and what y holds, and round once.
static void finish(const Call *call, const Group *group, float *all, int64_t first, int64_t count) {
  const Job *job = call->job;
  const Operand *scale = &job->tensor_scale;
  const char *stored = call->tensor_scale + row_start(scale, group->matrix, 0);
  const bool by_line = scale->columns.fragments > 1 || scale->columns.strides[0];
  ALIGNED float factors[TASK_LINES];
  if (by_line) read_floats(factors, scale, stored, first, count);
  for (int64_t r = 0; r < group->rows; r++) {
    float *sums = all + sum_at(r, 0);
    for (int64_t i = 0; i < count; i += LANES) {
      const Floats factor = by_line ? load(factors + i) : splat(*(const float *)stored);
      store(sums + i, job->divides ? load(sums + i) / factor : load(sums + i) * factor);
    }
    const uint32_t row = call->pass->rows[group->first + r];
    char *y = call->y + row_start(&job->y, group->matrix, row);
    if (call->bias) {
      const char *bias = call->bias + row_start(&job->bias, group->matrix, row);
      add_floats(sums, &job->bias, bias, first, count);
    }
    if (job->accumulate) add_floats(sums, &job->y, y, first, count);
    write_floats(&job->y, y, first, count, sums);
  }
}

static void multiply_lines(void *context, int64_t task, int64_t thread) {
  const Call *call = context;
  const int64_t task_lines = call->pass->task_lines, each = ceil_div(call->job->n, task_lines);
  const Group *group = call->pass->groups + task / each;
  const int64_t first = task % each * task_lines, count = least(task_lines, call->job->n - first);
  const bool few = is_few(call, group);
  float *sums = (float *)(call->own + thread * call->own_bytes);
  Lines lines;
  for (int64_t done = 0; done < count; done += lines.count) {
    take_lines(&lines, &call->weights, group->matrix, first + done, count - done,
               few ? LINES : PANEL_LINES, (uint8_t *)sums + call->sums_bytes);
    (few ? few_rows : many_rows)(sums + done, &lines, arranged_for(call, group), group->rows);
  }
  finish(call, group, sums, first, count);
}

static void run_pass(Call *call) {
  Pass *pass = call->pass;
  const int64_t n = call->job->n, threads = call->threads;
  const int64_t worth = ceil_div(pass->row_count * call->job->k, FLOATS_WORTH_A_THREAD);
  call->share(arrange_row, call, pass->row_count, least(threads, worth));
  const int64_t even = threads > 1 ? ceil_div(pass->group_count * n, TASKS_A_THREAD * threads) : n;
  pass->task_lines = least(TASK_LINES, round_up(even, PANEL_LINES));
  call->share(multiply_lines, call, pass->group_count * ceil_div(n, pass->task_lines), threads);
  pass->group_count = pass->row_count = 0;
}

// Queue one matrix's rows, in groups of nearly one size: those listed, or else the first `count`.
static void add_rows(Call *call, int64_t matrix, const uint32_t *listed, int64_t count) {
  Pass *pass = call->pass;
  for (int64_t done = 0; done < count;) {
    const int64_t rows = ceil_div(count - done, ceil_div(count - done, call->job->group_rows));
    if (pass->row_count + rows > PASS_ROWS) run_pass(call);
    pass->groups[pass->group_count++] = (Group){matrix, pass->row_count, rows};
    for (int64_t i = 0; i < rows; i++, done++)
      pass->rows[pass->row_count++] = listed ? listed[done] : done;
  }
}

static void write_zeros(const Call *call, int64_t row) {
  static const float zeros[MAX_RUN];
  const Job *job = call->job;
  char *y = call->y + row_start(&job->y, 0, row);
  for (int64_t first = 0; first < job->n; first += MAX_RUN)
    write_floats(&job->y, y, first, least(MAX_RUN, job->n - first), zeros);
}

// Queue each expert's rows, by a counting sort. A row whose id is out of range gets zeros.
static void add_routed_rows(Call *call, const uint32_t *ids, uint32_t *sorted) {
  const int64_t m = call->job->m, experts = call->job->matrices;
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

// The parts of a call's scratch memory, as byte offsets. None of them depends on n.
typedef struct {
  int64_t pass, steps, sorted, arranged, own, sums_bytes, own_bytes, bytes;
} Scratch;

static int64_t take(Scratch *scratch, int64_t bytes) {
  const int64_t start = scratch->bytes;
  scratch->bytes += round_up(bytes, CACHE_LINE);
  return start;
}

static Scratch scratch_for(const Job *job, bool routed, int64_t threads) {
  const int64_t rows = least(PASS_ROWS, routed ? job->m : job->m * job->matrices);
  Scratch s = {.sums_bytes = sum_at(rows, 0) * sizeof(float)};
  s.own_bytes = round_up(s.sums_bytes + room_for_copies(job->k), CACHE_LINE);
  s.pass = take(&s, sizeof(Pass));
  s.steps = take(&s, 2 * ceil_div(job->k, STEP) * sizeof(Step));
  s.sorted = take(&s, routed * (job->m + job->matrices + 1) * sizeof(uint32_t));
  s.arranged = take(&s, rows * round_up(job->k, DEPTH) * sizeof(float));
  s.own = take(&s, threads * s.own_bytes);
  return s;
}

int64_t scratch_bytes(const Job *job, bool routed, int64_t threads) {
  return scratch_for(job, routed, threads).bytes + CACHE_LINE;
}

// `bias` and `ids` may be null. Returns false if there is no memory for the scratch.
bool multiply(const Job *job, const char *x, const uint8_t *codes, const uint8_t *scales,
              const char *tensor_scale, const char *bias, char *y, const uint32_t *ids,
              Share *share, int64_t threads) {
  const Scratch s = scratch_for(job, ids, threads);
  char *allocated = malloc(s.bytes + CACHE_LINE);
  if (!allocated) return false;
  char *memory = allocated + -(uintptr_t)allocated % CACHE_LINE;
  Step *steps = (Step *)(memory + s.steps);
  Call call = {
      job, x, tensor_scale, bias, y,
      {codes, scales, &job->codes, &job->scales, job->k, job->pitch, job->in_steps, .steps = steps,
       .copied_steps = steps + ceil_div(job->k, STEP)},
      share, threads, (Pass *)(memory + s.pass), (float *)(memory + s.arranged), memory + s.own,
      s.sums_bytes, s.own_bytes,
  };
  find_steps(&call.weights);
  call.pass->group_count = call.pass->row_count = 0;
  if (ids)
    add_routed_rows(&call, ids, (uint32_t *)(memory + s.sorted));
  else
    for (int64_t matrix = 0; matrix < job->matrices; matrix++) add_rows(&call, matrix, NULL, job->m);
  if (call.pass->row_count) run_pass(&call);
  free(allocated);
  return true;
}
