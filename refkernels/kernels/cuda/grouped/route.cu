// Sorts the (token, slot) pairs by expert, keeping their order, into slices of ROWS rows. A slice
// belongs to one expert, so an expert's last slice may be partly empty.
//
// Block e places the pairs of expert e. Every block counts all the pairs for itself, which costs
// less than a second launch would, and no block waits for another.

constexpr unsigned NO_PAIR = ~0u;

struct alignas(8) Slice {
  unsigned expert, rows;
};

__device__ unsigned slices_for(unsigned rows) { return (rows + ROWS - 1) / ROWS; }

// The product's kernel never sees a pair that goes to no expert, so its zeros are written here.
// If the offsets are refused, no pair goes to any, and all get NaN.
__device__ void fill_unrouted(const char* ids, char* y, unsigned pairs, bool refused) {
  const unsigned warps = blockDim.x / 32;
  for (unsigned pair = blockIdx.x * warps + threadIdx.x / 32; pair < pairs; pair += gridDim.x * warps) {
    if (!refused && expert_of(ids, pair) < EXPERTS) continue;
    for (unsigned line = threadIdx.x % 32; line < N; line += 32) {
      store_float<Y::TYPE>(address_of<Y>(y, {0, pair, line}), refused ? not_a_number() : 0.0f);
    }
  }
}

extern "C" __global__ void __launch_bounds__(1024)
route(const char* ids, unsigned* sorted, Slice* slices, unsigned* slice_count, char* y, unsigned pairs) {
  __shared__ unsigned of_expert[EXPERTS], mine_of_warp[32];
  const unsigned expert = blockIdx.x, warp = threadIdx.x / 32, lane = threadIdx.x % 32;
  wait_for_earlier_kernels<DEPENDENT>();
  const bool refused = offsets_decrease(ids);
  // Each warp takes one run of the pairs, 32 at a turn.
  const unsigned run = (pairs + blockDim.x - 1) / blockDim.x * 32;
  const unsigned begin = warp * run, end = min(begin + run, pairs);
  const auto id_of = [&](unsigned pair) { return pair < end && !refused ? expert_of(ids, pair) : EXPERTS; };

  for (unsigned e = threadIdx.x; e < EXPERTS; e += blockDim.x) of_expert[e] = 0;
  __syncthreads();
  unsigned mine = 0;
  for (unsigned turn = begin; turn < end; turn += 32) {
    const unsigned id = id_of(turn + lane);
    if (id < EXPERTS) atomicAdd(&of_expert[id], 1);
    mine += __popc(__ballot_sync(~0u, id == expert));
  }
  if (lane == 0) mine_of_warp[warp] = mine;
  __syncthreads();

  unsigned earlier = 0;
  for (unsigned e = lane; e < expert; e += 32) earlier += slices_for(of_expert[e]);
  const unsigned first = sum_over_warp(earlier), rows = of_expert[expert];
  if (expert == EXPERTS - 1 && threadIdx.x == 0) *slice_count = first + slices_for(rows);
  for (unsigned i = threadIdx.x; i < slices_for(rows); i += blockDim.x) {
    slices[first + i] = {expert, min(rows - i * ROWS, ROWS)};
  }

  sorted += (long long)first * ROWS;
  for (unsigned i = rows + threadIdx.x; i < slices_for(rows) * ROWS; i += blockDim.x) sorted[i] = NO_PAIR;
  unsigned place = sum_over_warp(lane < warp ? mine_of_warp[lane] : 0);
  for (unsigned turn = begin; mine > 0 && turn < end; turn += 32) {
    const unsigned chosen = __ballot_sync(~0u, id_of(turn + lane) == expert);
    if (chosen >> lane & 1) sorted[place + __popc(chosen & (1u << lane) - 1)] = turn + lane;
    place += __popc(chosen);
  }
  if (!MIXES) fill_unrouted(ids, y, pairs, refused);
}
