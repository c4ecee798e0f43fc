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

// What each call passes. `bias` and `ids` may be null.
typedef struct {
  const Job *job;
  const char *x;
  const uint8_t *codes, *scales;
  const char *tensor_scale, *bias;
  char *y;
  const uint32_t *ids;  // the expert of each row
  Share *share;
  int64_t threads;
} Arguments;

// A pass is as many groups as there is room to arrange.
typedef struct {
  int64_t group_count, row_count, task_lines;
  Group groups[PASS_ROWS];
  uint32_t rows[PASS_ROWS];
} Pass;

// Where each part of a call's scratch memory starts, and their size. None depends on n.
typedef struct {
  int64_t pass, steps, sorted;
  int64_t arranged;      // x as float32: by groups, then runs of k, then rows
  int64_t sums, copies;  // of the first thread; each next one's lie `thread_bytes` further
  int64_t thread_bytes, bytes;
} Scratch;

typedef struct {
  Arguments given;
  Weights weights;
  Scratch at;
  char *scratch;
  Pass *pass;
} Call;

enum { FLOATS_WORTH_A_THREAD = 32768, TASKS_A_THREAD = 4 };

INLINE bool is_few(const Call *call, const Group *group) {
  return group->rows <= call->given.job->few_rows;
}

INLINE float *arranged_for(const Call *call, const Group *group) {
  float *all = (float *)(call->scratch + call->at.arranged);
  return all + group->first * round_up(call->given.job->k, DEPTH);
}

static void arrange_row(void *context, int64_t row, int64_t thread) {
  const Call *call = context;
  const Job *job = call->given.job;
  const Group *group = call->pass->groups;
  while (row >= group->first + group->rows) group++;
  const int64_t run = is_few(call, group) ? STEP : DEPTH;
  const char *from = call->given.x + row_start(&job->x, group->matrix, call->pass->rows[row]);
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
  const Job *job = call->given.job;
  const Operand *scale = &job->tensor_scale;
  const char *stored = call->given.tensor_scale + row_start(scale, group->matrix, 0);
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
    char *y = call->given.y + row_start(&job->y, group->matrix, row);
    if (call->given.bias) {
      const char *bias = call->given.bias + row_start(&job->bias, group->matrix, row);
      add_floats(sums, &job->bias, bias, first, count);
    }
    if (job->accumulate) add_floats(sums, &job->y, y, first, count);
    write_floats(&job->y, y, first, count, sums);
  }
}

static void multiply_lines(void *context, int64_t task, int64_t thread) {
  const Call *call = context;
  const int64_t n = call->given.job->n, task_lines = call->pass->task_lines;
  const int64_t tasks_a_group = ceil_div(n, task_lines);
  const Group *group = call->pass->groups + task / tasks_a_group;
  const int64_t first = task % tasks_a_group * task_lines, count = least(task_lines, n - first);
  const bool few = is_few(call, group);
  char *own = call->scratch + thread * call->at.thread_bytes;
  float *sums = (float *)(own + call->at.sums);
  Lines lines;
  for (int64_t done = 0; done < count; done += lines.count) {
    take_lines(&lines, &call->weights, group->matrix, first + done, count - done,
               few ? LINES : PANEL_LINES, (uint8_t *)own + call->at.copies);
    (few ? few_rows : many_rows)(sums + done, &lines, arranged_for(call, group), group->rows);
  }
  finish(call, group, sums, first, count);
}

static void run_pass(Call *call) {
  Pass *pass = call->pass;
  Share *share = call->given.share;
  const int64_t n = call->given.job->n, k = call->given.job->k, threads = call->given.threads;
  const int64_t worth = ceil_div(pass->row_count * k, FLOATS_WORTH_A_THREAD);
  share(arrange_row, call, pass->row_count, least(threads, worth));
  const int64_t even = threads > 1 ? ceil_div(pass->group_count * n, TASKS_A_THREAD * threads) : n;
  pass->task_lines = least(TASK_LINES, round_up(even, PANEL_LINES));
  share(multiply_lines, call, pass->group_count * ceil_div(n, pass->task_lines), threads);
  pass->group_count = pass->row_count = 0;
}

// Queue one matrix's rows, in groups of nearly one size: those listed, or else the first `count`.
static void add_rows(Call *call, int64_t matrix, const uint32_t *listed, int64_t count) {
  Pass *pass = call->pass;
  for (int64_t done = 0; done < count;) {
    const int64_t groups = ceil_div(count - done, call->given.job->group_rows);
    const int64_t rows = ceil_div(count - done, groups);
    if (pass->row_count + rows > PASS_ROWS) run_pass(call);
    pass->groups[pass->group_count++] = (Group){matrix, pass->row_count, rows};
    for (int64_t i = 0; i < rows; i++, done++)
      pass->rows[pass->row_count++] = listed ? listed[done] : done;
  }
}

static void write_zeros(const Call *call, int64_t row) {
  static const float zeros[MAX_RUN];
  const Job *job = call->given.job;
  char *y = call->given.y + row_start(&job->y, 0, row);
  for (int64_t first = 0; first < job->n; first += MAX_RUN)
    write_floats(&job->y, y, first, least(MAX_RUN, job->n - first), zeros);
}

// Queue each expert's rows, by a counting sort. A row whose id is out of range gets zeros.
static void add_routed_rows(Call *call) {
  const uint32_t *ids = call->given.ids;
  uint32_t *sorted = (uint32_t *)(call->scratch + call->at.sorted);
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

static int64_t reserve(Scratch *scratch, int64_t bytes) {
  const int64_t start = scratch->bytes;
  scratch->bytes += round_up(bytes, CACHE_LINE);
  return start;
}

static Scratch scratch_for(const Job *job, bool routed, int64_t threads) {
  const int64_t rows = least(PASS_ROWS, routed ? job->m : job->m * job->matrices);
  Scratch at = {0};
  at.pass = reserve(&at, sizeof(Pass));
  at.steps = reserve(&at, 2 * ceil_div(job->k, STEP) * sizeof(Step));
  at.sorted = reserve(&at, routed * (job->m + job->matrices + 1) * sizeof(uint32_t));
  at.arranged = reserve(&at, rows * round_up(job->k, DEPTH) * sizeof(float));
  at.sums = reserve(&at, sum_at(rows, 0) * sizeof(float));
  at.copies = reserve(&at, room_for_copies(job->k));
  at.thread_bytes = at.bytes - at.sums;
  at.bytes += (threads - 1) * at.thread_bytes + CACHE_LINE;  // and room to align it all
  return at;
}

int64_t scratch_bytes(const Job *job, bool routed, int64_t threads) {
  return scratch_for(job, routed, threads).bytes;
}

// Returns false if there is no memory for the scratch.
bool multiply(const void *arguments) {
  Call call;
  const Arguments *given = memcpy(&call.given, arguments, sizeof call.given);
  const Job *job = given->job;
  call.at = scratch_for(job, given->ids, given->threads);
  char *allocated = malloc(call.at.bytes);
  if (!allocated) return false;
  call.scratch = allocated + -(uintptr_t)allocated % CACHE_LINE;
  call.pass = (Pass *)(call.scratch + call.at.pass);
  call.pass->group_count = call.pass->row_count = 0;
  call.weights = (Weights){given->codes, given->scales, &job->codes, &job->scales,
                           job->k,       job->pitch,    job->in_steps};
  find_steps(&call.weights, (Step *)(call.scratch + call.at.steps));

  if (given->ids)
    add_routed_rows(&call);
  else
    for (int64_t i = 0; i < job->matrices; i++) add_rows(&call, i, NULL, job->m);
  if (call.pass->row_count) run_pass(&call);
  free(allocated);
  return true;
}
