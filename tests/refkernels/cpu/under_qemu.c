// Calls `multiply` on buffers from the standard input, and writes y to the standard output.
// Each buffer comes as its size, the place of its first element, and its bytes. It is put just
// before a page that cannot be read.

#include <stdio.h>
#include <sys/mman.h>
#include <unistd.h>

enum { JOB, VALUES, SCALES, TENSOR_SCALE, IDS, X, BIAS, Y, BUFFERS };

void share(Task *run, void *context, int64_t tasks, int64_t threads);

int main(void) {
  const int64_t page = sysconf(_SC_PAGESIZE);
  int64_t head[BUFFERS][2];
  char *start[BUFFERS];
  void *at[BUFFERS];
  for (int i = 0; i < BUFFERS; i++) {
    if (!fread(head[i], sizeof head[i], 1, stdin)) return 1;
    const int64_t size = head[i][0], room = round_up(size, page);
    char *pages = mmap(0, room + page, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    mprotect(pages + room, page, PROT_NONE);
    start[i] = pages + room - size;
    at[i] = size ? start[i] + head[i][1] : NULL;
    if (size && !fread(start[i], size, 1, stdin)) return 1;
  }
  const Arguments arguments = {at[JOB], at[VALUES], at[SCALES], at[TENSOR_SCALE], at[IDS],
                               share,   at[X],      at[BIAS],   at[Y],            2};
  return multiply(&arguments) || !fwrite(start[Y], head[Y][0], 1, stdout);
}
