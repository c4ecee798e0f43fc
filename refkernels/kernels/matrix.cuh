// Reads single elements of the matrices that plain.py describes, whether float or quantized.

struct Element {
  unsigned matrix, i, j;
};

// Work items in the order (i, matrix, j). The rows come last, so that their count is not compiled in.
template <typename Count, unsigned MATRICES, unsigned COLUMNS>
struct Grid {
  Count id = Count(blockIdx.x) * blockDim.x + threadIdx.x;

  __device__ bool before(unsigned rows) const { return id < Count(rows) * MATRICES * COLUMNS; }
  __device__ void advance() { id += Count(gridDim.x) * blockDim.x; }
  __device__ Element item(unsigned rows_each = 1, unsigned columns_each = 1) const {
    return {unsigned(id / COLUMNS % MATRICES), unsigned(id / COLUMNS / MATRICES) * rows_each,
            unsigned(id % COLUMNS) * columns_each};
  }
};

template <typename M, typename Byte>
__device__ Byte* address_of(Byte* values, Element e) {
  return values + M::values_at(e) * bytes_of(M::TYPE);
}

// `value`, times or over the tensor scale of an element's line. Floats have none.
template <typename M>
__device__ float with_tensor_scale(float value, const char* tensor_scale, Element e) {
  if constexpr (!M::QUANTIZED) return value;
  const float factor = at<float>(tensor_scale + M::tensor_scale_at(e) * sizeof(float));
  return M::DIVIDES ? __fdiv_rn(value, factor) : __fmul_rn(value, factor);
}

template <typename M>
struct Reader {
  const char *values, *scales, *tensor_scale;

  // What an element's code is multiplied by, rounded as the CPU rounds it.
  template <bool SCALED = true>
  __device__ float scale(Element e) const {
    const float block = load_scale<M::SCALE>(scales, M::scales_at(e));
    return SCALED ? with_tensor_scale<M>(block, tensor_scale, e) : block;
  }

  template <bool SCALED = true>
  __device__ auto read(Element e) const {
    if constexpr (M::QUANTIZED) {
      const long long bit = M::values_at(e) * bits_of(M::CODE);
      const unsigned code = at<unsigned char>(values + (bit >> 3)) >> (bit & 7);
      return __fmul_rn(code_value<M::CODE>(code), scale<SCALED>(e));
    } else {
      return load_float<M::TYPE>(address_of<M>(values, e));
    }
  }
};
