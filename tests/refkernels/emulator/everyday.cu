// Kernels as their users write them. They know nothing of the emulator.
#define KERNEL extern "C" __global__ void

__device__ double own_sum(const double* x, int n) {
  double sum = 0;
  for (int i = blockIdx.x * blockDim.x + threadIdx.x; i < n; i += gridDim.x * blockDim.x) sum += x[i];
  return sum;
}

__device__ double block_sum(double value) {
  extern __shared__ double partial[];
  partial[threadIdx.x] = value;
  for (int half = blockDim.x / 2; half; half /= 2) {
    __syncthreads();
    if (threadIdx.x < half) partial[threadIdx.x] += partial[threadIdx.x + half];
  }
  __syncthreads();
  return partial[0];
}

KERNEL sum_by_tree(const double* x, int n, double* out) {
  const double sum = block_sum(own_sum(x, n));
  if (threadIdx.x == 0) atomicAdd(out, sum);
}

KERNEL sum_by_shuffles(const double* x, int n, double* out) {
  double sum = own_sum(x, n);
  for (int d = warpSize / 2; d; d /= 2) sum += __shfl_down_sync(~0u, sum, d);
  if (threadIdx.x % warpSize == 0) atomicAdd(out, sum);
}

__device__ unsigned arrived;

KERNEL sum_by_last_block(const double* x, int n, double* out) {
  __shared__ bool last;
  const double sum = block_sum(own_sum(x, n));
  if (threadIdx.x == 0) {
    out[1 + blockIdx.x] = sum;
    __threadfence();
    last = atomicAdd(&arrived, 1) == gridDim.x - 1;
    __threadfence();
  }
  __syncthreads();
  if (!last) return;
  const double total = block_sum(threadIdx.x < gridDim.x ? out[1 + threadIdx.x] : 0);
  if (threadIdx.x == 0) out[0] = total, arrived = 0;
}

KERNEL transpose(const float* x, float* out, int rows, int columns) {
  __shared__ float tile[32][33];
  const int row = 32 * blockIdx.y, column = 32 * blockIdx.x, lane = threadIdx.x;
  for (int i = threadIdx.y; i < 32; i += blockDim.y)
    if (row + i < rows && column + lane < columns) tile[i][lane] = x[(row + i) * columns + column + lane];
  __syncthreads();
  for (int i = threadIdx.y; i < 32; i += blockDim.y)
    if (column + i < columns && row + lane < rows) out[(column + i) * rows + row + lane] = tile[lane][i];
}

KERNEL sort(int* x) {
  x += blockIdx.x * blockDim.x;
  const int t = threadIdx.x;
  for (int run = 2; run <= blockDim.x; run *= 2)
    for (int d = run / 2; d; d /= 2) {
      if (!(t & d) && (x[t] > x[t + d]) == !(t & run)) {
        const int kept = x[t];
        x[t] = x[t + d], x[t + d] = kept;
      }
      __syncthreads();
    }
}

__constant__ double WEIGHTS[3] = {0.25, 0.5, 0.25};

KERNEL blur(const double* x, double* out, int rows, int columns) {
  __shared__ double tile[18][18];
  const int top = 16 * blockIdx.y, left = 16 * blockIdx.x, i = threadIdx.y, j = threadIdx.x;
  for (int at = 16 * i + j; at < 18 * 18; at += 256) {
    const int row = min(max(top + at / 18 - 1, 0), rows - 1);
    tile[at / 18][at % 18] = x[row * columns + min(max(left + at % 18 - 1, 0), columns - 1)];
  }
  __syncthreads();
  double sum = 0;
  for (int at = 0; at < 9; ++at) sum += WEIGHTS[at / 3] * WEIGHTS[at % 3] * tile[i + at / 3][j + at % 3];
  if (top + i < rows && left + j < columns) out[(top + i) * columns + left + j] = sum;
}

KERNEL histogram(const unsigned char* x, int n, unsigned* out) {
  __shared__ unsigned bins[256];
  for (int i = threadIdx.x; i < 256; i += blockDim.x) bins[i] = 0;
  __syncthreads();
  for (int i = blockIdx.x * blockDim.x + threadIdx.x; i < n; i += gridDim.x * blockDim.x)
    atomicAdd(bins + x[i], 1);
  __syncthreads();
  for (int i = threadIdx.x; i < 256; i += blockDim.x) atomicAdd(out + i, bins[i]);
}

// state holds a ticket counter, then a total and a flag for each part. A block is one warp.
KERNEL scan(int* x, int* state) {
  const int t = threadIdx.x, part = __shfl_sync(~0u, t ? 0 : atomicAdd(state, 1), 0);
  int value = x[32 * part + t], before = 0;
  for (int d = 1; d < 32; d *= 2) value += (t >= d) * __shfl_up_sync(~0u, value, d);
  if (t == 31) {
    if (part) {
      while (!atomicAdd(state + 2 * part, 0)) {}
      __threadfence();
      before = state[2 * part - 1];
    }
    state[2 * part + 1] = before + value;
    __threadfence();
    atomicExch(state + 2 * part + 2, 1);
  }
  x[32 * part + t] = value + __shfl_sync(~0u, before, 31);
}

KERNEL sum_as_threads_leave(const int* x, int n, int* out) {
  __shared__ int partial[64];
  const int t = threadIdx.x;
  if (t >= 64) return;
  partial[t] = t < n ? x[t] : 0;
  for (int half = 32; half; half /= 2) {
    __syncthreads();
    if (t >= half) return;
    partial[t] += partial[t + half];
  }
  *out = partial[0];
}

__device__ __noinline__ int count_in_block(bool holds) { return __syncthreads_count(holds); }

KERNEL sum_by_a_call(const int* x, int n, int* out) {
  int sum = 0, value = threadIdx.x < n ? x[threadIdx.x] : 0;
  for (int bit = 0; count_in_block(value >> bit); ++bit) sum += count_in_block(value >> bit & 1) << bit;
  if (threadIdx.x == 0) *out = sum;
}

KERNEL sum_by_ballot(const int* x, int n, int* out) {
  const int t = threadIdx.x;
  const unsigned mask = __ballot_sync(~0u, t < n);
  if (t >= n) return;
  int sum = x[t];
  for (int by = 16; by; by /= 2) {
    const int other = __shfl_down_sync(mask, sum, by);
    if (t % 32 + by < 32 && t + by < n) sum += other;
  }
  if (t % 32 == 0) atomicAdd(out, sum);
}
