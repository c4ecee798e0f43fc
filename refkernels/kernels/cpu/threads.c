// A pool of threads that shares out tasks. One pool serves every kernel of a process.
//
// The caller works too, and waits only for workers that have joined in. So a worker that is asleep,
// or has no core, delays nobody. Beside PyTorch the pool stands down, and tasks go to PyTorch's
// OpenMP threads: those spin between its operators, and two sets would fight over the cores.

#define _GNU_SOURCE
#include <pthread.h>
#include <sched.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <stdint.h>
#include <time.h>

enum {
  MAX_THREADS = 256,
  SPIN_NANOSECONDS = 200000,  // for which a waiting thread holds on to its core
  LATE_NANOSECONDS = 500000,  // more than it takes to wake a thread that has a core
  LONGEST_WAIT = 10000000,
  PATIENCE = 50,  // so that waiting for borrowed threads takes 2% of the time or less
};

// A thread's own tasks. They are neighbours, so each one's prefetches serve the next.
typedef struct {
  _Alignas(64) _Atomic int64_t next;
  int64_t end;
} Queue;

typedef void Task(void *context, int64_t task, int64_t thread);

typedef struct {
  Task *run;
  void *context;
  int64_t threads;
  _Atomic int64_t arrived;  // how many threads have come for tasks
  _Atomic int64_t emptied;  // when the first one found no task left
  Queue queues[MAX_THREADS];
} Work;

static struct {
  atomic_bool taken;         // by a caller; another one meanwhile works alone
  Work *work;
  _Atomic int64_t seats;     // how many more workers may join the work
  _Atomic int64_t finished;  // how many have joined it and left
  _Atomic int64_t sleepers;
  int64_t borrows_from;      // the time before which OpenMP's threads are left alone
  int64_t workers;
  pthread_t handles[MAX_THREADS];
  pthread_mutex_t lock;
  pthread_cond_t wake;
} pool;

typedef void Parallel(void (*)(void *), void *, unsigned threads, unsigned flags);

static Parallel *_Atomic borrowed;  // OpenMP's GOMP_parallel

static int64_t least(int64_t a, int64_t b) { return a < b ? a : b; }

// Empty this thread's queue, and then help with the others.
static void take_tasks(void *argument) {
  Work *work = argument;
  const int64_t thread = work->arrived++;
  if (thread >= work->threads) return;
  for (int64_t i = 0; i < work->threads; i++) {
    Queue *queue = &work->queues[(thread + i) % work->threads];
    for (int64_t task; queue->next < queue->end && (task = queue->next++) < queue->end;)
      work->run(work->context, task, thread);
  }
}

static int64_t now(void) {
  struct timespec time;
  clock_gettime(CLOCK_MONOTONIC, &time);
  return time.tv_sec * 1000000000LL + time.tv_nsec;
}

// A model's products come in quick succession, so a worker watches for a while before it sleeps.
// It yields as it does, in case its core is wanted.
static void wait_for_a_seat(void) {
  for (int64_t start = now(); !pool.seats; sched_yield()) {
    if (now() - start < SPIN_NANOSECONDS) continue;
    pthread_mutex_lock(&pool.lock);
    pool.sleepers++;
    if (!pool.seats) pthread_cond_wait(&pool.wake, &pool.lock);
    pool.sleepers--;
    pthread_mutex_unlock(&pool.lock);
    start = now();
  }
}

static void *worker(void *unused) {
  for (;;) {
    wait_for_a_seat();
    int64_t seats = pool.seats;
    if (seats && atomic_compare_exchange_strong(&pool.seats, &seats, seats - 1)) {
      take_tasks(pool.work);
      pool.finished++;
    }
  }
  return unused;
}

// Signals are for the program's own threads. If no more threads can be had, fewer do the work.
static void start_workers(int64_t wanted) {
  sigset_t all, before;
  sigfillset(&all);
  pthread_sigmask(SIG_SETMASK, &all, &before);
  while (pool.workers < wanted && !pthread_create(&pool.handles[pool.workers], NULL, worker, NULL))
    pool.workers++;
  pthread_sigmask(SIG_SETMASK, &before, NULL);
}

// Workers inherit their affinity when they start, and must follow the caller's if it changes.
static void follow_affinity(void) {
#ifdef __linux__
  static cpu_set_t followed;
  cpu_set_t allowed;
  if (sched_getaffinity(0, sizeof allowed, &allowed) || CPU_EQUAL(&allowed, &followed)) return;
  followed = allowed;
  for (int64_t i = 0; i < pool.workers; i++)
    pthread_setaffinity_np(pool.handles[i], sizeof allowed, &allowed);
#endif
}

static void work_together(Work *work, int64_t helpers) {
  if (pool.workers < helpers) start_workers(helpers);
  follow_affinity();
  pool.work = work;
  pool.finished = 0;
  pool.seats = helpers;
  if (pool.sleepers) {
    pthread_mutex_lock(&pool.lock);
    pthread_cond_broadcast(&pool.wake);
    pthread_mutex_unlock(&pool.lock);
  }
  take_tasks(work);
  const int64_t joined = helpers - atomic_exchange(&pool.seats, 0);
  for (const int64_t start = now(); pool.finished < joined;)
    if (now() - start > SPIN_NANOSECONDS) sched_yield();
}

static void take_tasks_and_time(void *argument) {
  Work *work = argument;
  take_tasks(work);
  int64_t none = 0;
  atomic_compare_exchange_strong(&work->emptied, &none, now());
}

// OpenMP waits for every thread, and on a busy machine one may be milliseconds from having a core.
// When the wait is longer than the work, the pool takes over for a while.
static void work_on_borrowed_threads(Work *work, int64_t start) {
  atomic_init(&work->emptied, 0);
  borrowed(take_tasks_and_time, work, 0, 0);  // a smaller team would end the other threads
  const int64_t end = now(), waited = end - work->emptied;
  if (waited > LATE_NANOSECONDS && waited > work->emptied - start)
    pool.borrows_from = end + PATIENCE * least(waited, LONGEST_WAIT);
}

// Call `run` once for each task, on at most `threads` threads, which are numbered from 0.
void share(Task *run, void *context, int64_t tasks, int64_t threads) {
  threads = least(least(threads, tasks), MAX_THREADS);
  if (threads < 2 || atomic_exchange(&pool.taken, true)) {
    for (int64_t task = 0; task < tasks; task++) run(context, task, 0);
    return;
  }
  Work work;
  work.run = run, work.context = context, work.threads = threads;
  atomic_init(&work.arrived, 0);
  for (int64_t i = 0; i < threads; i++) {
    atomic_init(&work.queues[i].next, tasks * i / threads);
    work.queues[i].end = tasks * (i + 1) / threads;
  }
  const int64_t start = now();
  if (borrowed && start >= pool.borrows_from)
    work_on_borrowed_threads(&work, start);
  else
    work_together(&work, threads - 1);
  pool.taken = false;
}

void borrow_threads(Parallel *parallel) { borrowed = parallel; }

// A forked child has none of the workers, and its copy of the lock may be held. It cannot run on
// OpenMP either, which would wait for the parent's threads.
static void empty_pool(void) {
  borrowed = NULL;
  pool.taken = false;
  pool.seats = pool.sleepers = pool.workers = 0;
  pthread_mutex_init(&pool.lock, NULL);
  pthread_cond_init(&pool.wake, NULL);
}

__attribute__((constructor)) static void start(void) {
  empty_pool();
  pthread_atfork(NULL, NULL, empty_pool);
}
