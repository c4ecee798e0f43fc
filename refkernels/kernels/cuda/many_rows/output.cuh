// How a consumer warp of many_rows.cu turns its sums into rows of y.

// A thread's sums: for each wgmma tile, and each octet of rows, two strips of lines by two rows.
using Sums = float[TILES][ROWS / 2];
// The same sums with the octet first, so that those of a short slice are at the start.
using OctetSums = float[ROWS / 8][TILES][4];

__device__ void order_by_octet(const Sums& sums, OctetSums& ordered) {
#pragma unroll
  for (unsigned i = 0; i < TILES * ROWS / 2; ++i) {
    const unsigned tile = i / (ROWS / 2), place = i % (ROWS / 2);
    ordered[place / 4][tile][place % 4] = sums[tile][place];
  }
}

struct Output {
  const char *tensor_scale, *bias, *x_scale;
  char* y;
};

// What belongs to a thread's lines. It is read before the main loop, so nothing waits for it later.
struct Lines {
  float scale[TILES][2] = {}, bias[TILES][2] = {};

  __device__ Lines(Thread t, const Job& job, Output out) {
    out.tensor_scale += tensor_scale_start(job.expert), out.bias += bias_start(job.expert);
#pragma unroll
    for (unsigned i = 0; i < 2 * TILES; ++i) {
      const unsigned tile = i / 2, strip = i % 2;
      if (!tensor_scale_inside(t, job.group, tile, strip)) continue;
      scale[tile][strip] = at<float>(out.tensor_scale + tensor_scale_at(t, job.group, tile, strip));
      if (HAS_BIAS) bias[tile][strip] = load_float<BIAS_TYPE>(out.bias + bias_at(t, job.group, tile, strip));
    }
  }

  // A sum at its true size, in one multiplication unless the tensor scale divides.
  __device__ float undo_scales(float sum, unsigned tile, unsigned strip) const {
    constexpr float FACTOR = DECODE_FACTOR<SCALE>;
    return DIVIDES ? sum / scale[tile][strip] * FACTOR : sum * (scale[tile][strip] * FACTOR);
  }
};

// Adds up a cluster's sums in the order of k. Each warp's total goes to one block, and this says
// whether it is this one. Before it exits, a block must then call `cluster_wait`.
__device__ bool add_across_cluster(Thread t, const Job& job, OctetSums& sums) {
  if constexpr (CLUSTER == 1) return true;
  constexpr unsigned OCTETS = ROWS / 8;
  sync_some_threads<CONSUMER_WARPS * 32>();  // the partial sums overwrite the stages
#pragma unroll
  for (unsigned i = 0; i < TILES * OCTETS; ++i) {
    Vector four;
#pragma unroll
    for (unsigned j = 0; j < 4; ++j) {
      float& sum = sums[i / TILES][i % TILES][j];
      four.word[j] = __float_as_uint(sum), sum = 0.0f;
    }
    if (i / TILES < job.octets()) store_shared(partial_at(t, i), four);
  }
  sync_cluster<CLUSTER>();
  const bool mine = t.warp % CLUSTER == t.rank;
#pragma unroll 1
  for (unsigned rank = 0; mine && rank < CLUSTER; ++rank) {
    const unsigned to_rank = in_block<CLUSTER>(rank, shared_start()) - shared_start();
#pragma unroll
    for (unsigned i = 0; i < TILES * OCTETS; ++i) {
      const Vector four = i / TILES < job.octets() ? load_cluster_vector(partial_at(t, i) + to_rank) : Vector{};
#pragma unroll
      for (unsigned j = 0; j < 4; ++j) sums[i / TILES][i % TILES][j] += __uint_as_float(four.word[j]);
    }
  }
  cluster_arrive<CLUSTER>();
  return mine;
}

// A thread holds single values of many rows. So the warp transposes four 8 x 8 matrices at a time, a
// patch, after which each lane has eight neighbours in one row.
#if STORE_BYTES == 16
__device__ void write_patch(Thread t, const Job& job, const Work& work, unsigned patch, Vector matrices, char* y) {
  __syncwarp();  // the last patch has been read
  store_matrices_transposed(patch_to(t), matrices);
  __syncwarp();
  const Vector eight = load_shared_vector(patch_from(t));
  if (vector_row(t, patch) < job.rows && vector_inside(t, job.group, patch)) {
    at<Vector>(y + y_start(0, work.row(job, vector_row(t, patch))) + vector_at(t, job.group, patch)) = eight;
  }
}
#endif

// Nothing is narrowed until the one rounding at the end.
__device__ void write_y(Thread t, const Job& job, const Work& work, const OctetSums& sums, const Lines& lines, Output out) {
  Vector matrices;
#pragma unroll
  for (unsigned matrix = 0; matrix < ROWS / 8 * TILES * 2; ++matrix) {
    const unsigned octet = matrix / 2 / TILES, tile = matrix / 2 % TILES, strip = matrix % 2;
    if (matrix % 4 == 0 && octet >= job.octets()) return;
    float value[2];
    char* address[2];
    bool inside[2];
#pragma unroll
    for (unsigned i = 0; i < 2; ++i) {
      const unsigned row = work.row(job, y_row(t, octet, i));
      inside[i] = y_row(t, octet, i) < job.rows && y_inside(t, job.group, octet, tile, strip, i);
      address[i] = out.y + y_start(0, row) + y_at(t, job.group, octet, tile, strip, i);
      value[i] = sums[octet][tile][2 * strip + i];
      if (SCALES_X && inside[i]) value[i] = scaled<X_DIVIDES>(value[i], at<float>(out.x_scale + x_scale_start(0, row)));
      value[i] = lines.undo_scales(value[i], tile, strip);
      if (HAS_BIAS) value[i] += lines.bias[tile][strip];
      if (ACCUMULATE && inside[i]) value[i] += load_float<Y_TYPE>(address[i]);
      if (STORE_BYTES == bytes_of(Y_TYPE) && inside[i]) store_float<Y_TYPE>(address[i], value[i]);
    }
#if STORE_BYTES == 16
    matrices.word[matrix % 4] = round_pair<Y_TYPE>(value[0], value[1]);
    if (matrix % 4 == 3) write_patch(t, job, work, matrix / 4, matrices, out.y);
#else
    if (STORE_BYTES > bytes_of(Y_TYPE) && inside[0]) at<unsigned>(address[0]) = round_pair<Y_TYPE>(value[0], value[1]);
#endif
  }
}
