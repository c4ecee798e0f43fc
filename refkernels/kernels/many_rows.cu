// y[m, n] = x[m, k] @ w[n, k].T for NVFP4 or MXFP4 weights and many rows of x, on Hopper.
//
// One warpgroup, the producer, keeps a ring of stages in shared memory full. Two consumers decode
// their lines of each stage into registers and give them to wgmma as A, with x as B straight from
// shared memory. While one consumer decodes, the tensor cores work for the other.
//
// Names in capitals, and the functions that end in _at, _inside, _corner, _to and _from, are
// generated from the layouts of many_rows.py.

constexpr unsigned WARPGROUP = 128, CONSUMERS = 2;
constexpr unsigned FULL = 0, EMPTY = 1;  // each stage's two mbarriers
constexpr unsigned OCTETS = ROWS / 8;
using Sums = float[TILES][4 * OCTETS];

// A place in the ring. The parity flips at each lap.
struct Ring {
  unsigned stage, parity;

  __device__ void advance() {
    if (++stage == STAGES) stage = 0, parity ^= 1;
  }
};

__device__ void produce(Thread t, Ring& ring, const TensorMap& x, const TensorMap& weights,
                        const char* scales) {
#pragma unroll 1
  for (unsigned step = 0; step < STEPS; ++step, ring.advance()) {
    const unsigned full = mbarrier(t, FULL, ring.stage);
    wait_for_phase(mbarrier(t, EMPTY, ring.stage), ring.parity);
    if (t.warp == 0 && t.lane == 0) {
      arrive_expecting(full, BULK_BYTES);
      load_box(weights_to(t, ring.stage), weights, weights_corner(t, step), full);
      load_box(x_to(t, ring.stage), x, x_corner(t, step), full);
    }
#pragma unroll
    for (unsigned i = 0; i < SCALE_COPIES; ++i) {
      start_copy<SCALE_BYTES>(scales_to(t, ring.stage, i), scales + scales_at(t, step, i),
                              scales_inside(t, step, i));
    }
    arrive_after_copies(full);
  }
}

// Adds one stage: this warpgroup's lines by 128 k. Each word is decoded while the last one's
// instructions run.
__device__ void multiply(Thread t, unsigned stage, Sums& sums) {
  const auto stage_x = descriptor(x_to(t, stage), X_OCTET_BYTES);
  Vector codes[TILES][2];
  unsigned factor[TILES][2][2];
  load_weights<X_TYPE, SCALE>(t, stage, codes, factor);
#pragma unroll
  for (unsigned word = 0; word < 4; ++word) {
    unsigned a[TILES][2][4];
#pragma unroll
    for (unsigned tile = 0; tile < TILES; ++tile) decode_a<X_TYPE, SCALE>(codes[tile], factor[tile], word, a[tile]);
    pin(a);
    begin_wgmmas();
#pragma unroll
    for (unsigned half = 0; half < 2; ++half) {
      const auto x = advanced(stage_x, x_within_stage(t, 2 * word + half));
#pragma unroll
      for (unsigned tile = 0; tile < TILES; ++tile) wgmma<X_TYPE>(sums[tile], a[tile][half], x);
    }
    commit_wgmmas();
    wait_for_wgmmas<1>();
  }
  wait_for_wgmmas<0>();
  pin(sums);
}

// Leaves this rank's share of the cluster's totals in the first octets, added in the order of k.
__device__ void add_partials(Thread t, Sums& sums) {
  sync_some_threads<CONSUMERS * WARPGROUP>();  // the partial sums overwrite the rings
#pragma unroll
  for (unsigned tile = 0; tile < TILES; ++tile) {
#pragma unroll
    for (unsigned octet = 0; octet < OCTETS; ++octet) {
      Vector four;
#pragma unroll
      for (unsigned i = 0; i < 4; ++i) {
        four.word[i] = __float_as_uint(sums[tile][4 * octet + i]);
        sums[tile][4 * octet + i] = 0.0f;
      }
      store_shared(partial_to(t, tile, octet), four);
    }
  }
  sync_cluster<CLUSTER>();
#pragma unroll
  for (unsigned rank = 0; rank < CLUSTER; ++rank) {
#pragma unroll
    for (unsigned tile = 0; tile < TILES; ++tile) {
#pragma unroll
      for (unsigned octet = 0; octet < OCTETS / CLUSTER; ++octet) {
        const Vector four = load_cluster_vector(in_block<CLUSTER>(rank, partial_from(t, tile, octet)));
#pragma unroll
        for (unsigned i = 0; i < 4; ++i) sums[tile][4 * octet + i] += __uint_as_float(four.word[i]);
      }
    }
  }
}

__device__ void consume(Thread t, Ring& ring, const char* tensor_scale, const char* bias, char* y,
                        unsigned m) {
  float line_scale[TILES][2] = {}, line_bias[TILES][2] = {};
#pragma unroll
  for (unsigned tile = 0; tile < TILES; ++tile) {
#pragma unroll
    for (unsigned strip = 0; strip < 2; ++strip) {
      if (!tensor_scale_inside(t, tile, strip)) continue;
      line_scale[tile][strip] = at<float>(tensor_scale + tensor_scale_at(t, tile, strip));
      if (HAS_BIAS) line_bias[tile][strip] = load_float<BIAS_TYPE>(bias + bias_at(t, tile, strip));
    }
  }

  Sums sums = {};
  pin(sums);
#pragma unroll 1
  for (unsigned step = 0; step < STEPS; ++step, ring.advance()) {
    wait_for_phase(mbarrier(t, FULL, ring.stage), ring.parity);
    multiply(t, ring.stage, sums);
    if (t.lane == 0) arrive(mbarrier(t, EMPTY, ring.stage));
  }

  if constexpr (CLUSTER > 1) add_partials(t, sums);
  cluster_arrive<CLUSTER>();
#pragma unroll
  for (unsigned tile = 0; tile < TILES; ++tile) {
#pragma unroll
    for (unsigned i = 0; i < 4 * OCTETS / CLUSTER; ++i) {
      const unsigned octet = i / 4, strip = i / 2 % 2, row = i % 2;
      if (!y_inside(t, tile, octet, strip, row, m)) continue;
      const float value = undo_scales<SCALE, DIVIDES>(sums[tile][i], line_scale[tile][strip]);
      write_output<Y_TYPE, HAS_BIAS, ACCUMULATE>(y + y_at(t, tile, octet, strip, row), value,
                                                 line_bias[tile][strip]);
    }
  }
  cluster_wait<CLUSTER>();  // a block's shared memory must outlive the others' reads of it
}

extern "C" __global__ void __launch_bounds__((1 + CONSUMERS) * WARPGROUP, 1) CLUSTER_DIMS
many_rows(const __grid_constant__ TensorMap x, const __grid_constant__ TensorMap weights,
          const char* scales, const char* tensor_scale, const char* bias, char* y, unsigned m,
          unsigned tiles) {
  Thread t = this_thread<CLUSTER>();
  if (threadIdx.x < STAGES) {
    init_mbarrier(mbarrier(t, FULL, threadIdx.x), WARPGROUP + 1);  // the scales, and the boxes
    init_mbarrier(mbarrier(t, EMPTY, threadIdx.x), CONSUMERS * WARPGROUP / 32);
    publish_mbarriers();
  }
  __syncthreads();

  // t.cluster goes through the tiles that this block takes in turn.
  if (threadIdx.x < WARPGROUP) {
    give_up_registers<40>();
    Ring ring = {0, 1};  // every stage starts empty
    for (; t.cluster < tiles; t.cluster += gridDim.x / CLUSTER) produce(t, ring, x, weights, scales);
    commit_copies();
    wait_for_copies<0>();
    if constexpr (CLUSTER > 1) sync_cluster<CLUSTER>(), sync_cluster<CLUSTER>();
  } else {
    claim_registers<232>();
    t.warp -= WARPGROUP / 32;
    Ring ring = {0, 0};
    for (; t.cluster < tiles; t.cluster += gridDim.x / CLUSTER) consume(t, ring, tensor_scale, bias, y, m);
  }
}
