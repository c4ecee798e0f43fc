// y[m, n] = x[m, k] @ w[n, k].T for NVFP4 or MXFP4 weights and a few rows of x.
//
// With so few rows the time goes to reading the weights, so each warp streams its 32 lines through
// a ring in shared memory, several steps ahead of their use. The weights are mma's A operand and x
// is B. To fill the card, k is split over warps and over a cluster's blocks, and the partial sums
// are added in a fixed order.
//
// Names in capitals, and the functions that end in _start, _at, _inside, _to and _from, are generated
// by layouts.py. They give a byte offset in an operand (_at), its guard (_inside), or
// an address in shared memory.

constexpr unsigned TILES = 2;  // mma tiles of 16 lines in a warp
using Sums = float[TILES][OCTETS][4];

// Starts one step's weights on their way. Scales come for several steps at once, because a line's
// scales for one step are only a quarter of a sector.
__device__ void fetch_weights(Thread t, unsigned step, const char* weights, const char* scales) {
  if (step < STEPS) {
#pragma unroll 8
    for (unsigned i = 0; i < WEIGHT_COPIES; ++i) {
      start_copy<WEIGHT_BYTES>(weights_to(t, step, i), weights + weights_at(t, step, i),
                               weights_inside(t, step, i));
    }
    if (step % SCALE_STEPS == 0) {
      const unsigned batch = step / SCALE_STEPS;
#pragma unroll 8
      for (unsigned i = 0; i < SCALE_COPIES; ++i) {
        start_copy<SCALE_BYTES>(scales_to(t, batch, i),
                                scales + scales_at(t, batch, i), scales_inside(t, batch, i));
      }
    }
  }
  commit_copies();
}

// x passes through registers, where it is reordered once for all the warps that will read it.
__device__ void fetch_x(Thread t, unsigned step, const char* x, unsigned m, Vector (&held)[X_COPIES]) {
#pragma unroll
  for (unsigned i = 0; i < X_COPIES; ++i) {
    if (K_IS_RAGGED) held[i] = {};  // past k, x must be zero; rows past m are never written out
#pragma unroll
    for (unsigned piece = 0; piece < sizeof(Vector) / X_BYTES; ++piece) {
      if (step < STEPS && x_inside(t, step, i, piece, m)) {
        load_piece<X_BYTES>(held[i], piece, x + x_at(t, step, i, piece));
      }
    }
  }
}

__device__ void share_x(Thread t, unsigned step, const Vector (&held)[X_COPIES]) {
#pragma unroll
  for (unsigned i = 0; i < X_COPIES; ++i) {
    store_shared(x_to(t, step, i), in_decoded_order(held[i]));
  }
}

// Adds one step: 32 lines by 128 k. A lane has four words of one line in each strip of 8 lines.
__device__ void multiply(Thread t, unsigned step, Sums& sums) {
  Vector codes[TILES][2];
  unsigned factor[TILES][2][2];
  load_weights<X_TYPE, SCALE>(t, step, codes, factor);
#pragma unroll
  for (unsigned word = 0; word < 4; ++word) {
    Vector x[OCTETS];
#pragma unroll
    for (unsigned octet = 0; octet < OCTETS; ++octet) {
      x[octet] = load_shared_vector(x_from(t, step, octet, word));
    }
#pragma unroll
    for (unsigned tile = 0; tile < TILES; ++tile) {
      unsigned a[2][4];
      decode_a<X_TYPE, SCALE>(codes[tile], factor[tile], word, a);
#pragma unroll
      for (unsigned half = 0; half < 2; ++half) {
#pragma unroll
        for (unsigned octet = 0; octet < OCTETS; ++octet) {
          const unsigned* b = x[octet].word + 2 * half;
          mma<X_TYPE>(sums[tile][octet], a[half], b[0], b[1]);
        }
      }
    }
  }
}

__device__ void share_partials(Thread t, const Sums& sums) {
#pragma unroll
  for (unsigned tile = 0; tile < TILES; ++tile) {
#pragma unroll
    for (unsigned octet = 0; octet < OCTETS; ++octet) {
#pragma unroll
      for (unsigned i = 0; i < 4; ++i) {
        store_shared(partial_to(t, tile, octet, i), sums[tile][octet][i]);
      }
    }
  }
}

// Always in the order of k, so every run gives the same bits.
__device__ void add_partials(Thread t, float (&totals)[OUTPUTS]) {
#pragma unroll
  for (unsigned rank = 0; rank < CLUSTER; ++rank) {
#pragma unroll
    for (unsigned part = 0; part < WARPS_K; ++part) {
#pragma unroll
      for (unsigned i = 0; i < OUTPUTS; ++i) {
        totals[i] += load_from_cluster<CLUSTER>(in_block<CLUSTER>(rank, partial_from(t, part, i)));
      }
    }
  }
}

__device__ void write_y(Thread t, const float (&totals)[OUTPUTS], float scale, float bias, char* y,
                        unsigned m) {
#pragma unroll
  for (unsigned i = 0; i < OUTPUTS; ++i) {
    if (!y_inside(t, i, m)) continue;
    const float value = undo_scales<SCALE, DIVIDES>(totals[i], scale);
    write_output<Y_TYPE, HAS_BIAS, ACCUMULATE>(y + y_at(t, i), value, bias);
  }
}

extern "C" __global__ void __launch_bounds__(WARPS * 32, BLOCKS_PER_SM) CLUSTER_DIMS
few_rows(const char* x, const char* weights,
         const char* scales, const char* tensor_scale,
         const char* bias, char* y, unsigned m) {
  const Thread t = this_thread<CLUSTER>();
  const bool adds = t.warp < ADDING_WARPS;
  const unsigned matrix = blockIdx.y;
  x += x_start(matrix), y += y_start(matrix), tensor_scale += tensor_scale_start(matrix);
  weights += weights_start(matrix), scales += scales_start(matrix);

  // Asked for ahead of the weights, so that nothing waits for them later.
  float line_scale = 1.0f, line_bias = 0.0f;
  if (adds && tensor_scale_inside(t)) line_scale = at<float>(tensor_scale + tensor_scale_at(t));
  if (HAS_BIAS && adds && bias_inside(t)) line_bias = load_float<BIAS_TYPE>(bias + bias_at(t));

  // x is needed first, so it must not queue behind weights that are needed steps later. A barrier
  // after each fetch_x keeps the assembler from issuing them in the other order.
  Vector next_x[X_COPIES] = {};
  fetch_x(t, 0, x, m, next_x);
  __syncwarp();
#pragma unroll
  for (unsigned step = 0; step < STAGES - 1; ++step) fetch_weights(t, step, weights, scales);

  Sums sums = {};
#pragma unroll SCALE_STEPS  // makes the rings' offsets constants: 0.4 fewer instructions a weight
  for (unsigned step = 0; step < STEPS; ++step) {
    share_x(t, step, next_x);
    fetch_x(t, step + 1, x, m, next_x);
    wait_for_copies<STAGES - 2>();
    __syncthreads();  // this step's data is all here, and the last step's stage is free
    fetch_weights(t, step + STAGES - 1, weights, scales);
    multiply(t, step, sums);
  }

  __syncthreads();  // the partial sums overwrite the rings
  share_partials(t, sums);
  sync_cluster<CLUSTER>();
  float totals[OUTPUTS] = {};
  if (adds) add_partials(t, totals);
  cluster_arrive<CLUSTER>();
  if (adds) write_y(t, totals, line_scale, line_bias, y, m);
  cluster_wait<CLUSTER>();  // a block's shared memory must outlive the others' reads of it
}
