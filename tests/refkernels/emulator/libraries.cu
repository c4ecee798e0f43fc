// Correct uses of CUDA's own libraries. Each kernel has 128 threads, and leaves x's sum in every y.
#include <cooperative_groups.h>
#include <cub/block/block_reduce.cuh>
#include <cuda/barrier>
#include <cuda/pipeline>

#pragma nv_diag_suppress static_var_with_dynamic_init
#define KERNEL(name) extern "C" __global__ void name(const int* x, int* y)

__device__ int sum_of(const int* tile, int count) {
  int sum = 0;
#pragma unroll 1
  for (int i = 0; i < count; ++i) sum += tile[i];
  return sum;
}

KERNEL(block_reduce) {
  using Reduce = cub::BlockReduce<int, 128>;
  __shared__ Reduce::TempStorage storage;
  __shared__ int total;
  const int sum = Reduce(storage).Sum(x[threadIdx.x]);
  if (threadIdx.x == 0) total = sum;
  __syncthreads();
  y[threadIdx.x] = total;
}

KERNEL(barrier) {
  __shared__ cuda::barrier<cuda::thread_scope_block> copied;
  __shared__ alignas(16) int tile[128];
  const auto block = cooperative_groups::this_thread_block();
  if (threadIdx.x == 0) init(&copied, block.size());
  block.sync();
  cuda::memcpy_async(block, tile, x, cuda::aligned_size_t<16>(sizeof tile), copied);
  copied.arrive_and_wait();
  y[threadIdx.x] = sum_of(tile, 128);
  copied.arrive_and_drop();
}

KERNEL(pipeline) {
  __shared__ cuda::pipeline_shared_state<cuda::thread_scope_block, 2> state;
  __shared__ alignas(16) int tiles[2][32];
  const auto block = cooperative_groups::this_thread_block();
  auto stages = cuda::make_pipeline(block, &state);
  int sum = 0;
  for (int used = 0, fetched = 0; used < 4; ++used) {
    for (; fetched < min(used + 2, 4); ++fetched) {
      stages.producer_acquire();
      cuda::memcpy_async(block, tiles[fetched % 2], x + 32 * fetched, sizeof tiles[0], stages);
      stages.producer_commit();
    }
    stages.consumer_wait();
    sum += sum_of(tiles[used % 2], 32);
    stages.consumer_release();
  }
  y[threadIdx.x] = sum;
}
