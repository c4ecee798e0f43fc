// Reads single elements of the matrices that codegen/matrices.py describes, whether float or quantized.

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

template <typename M, typename Byte, typename E = Element>
__device__ Byte* address_of(Byte* values, E e) {
  return values + M::values_at(e) * bytes_of(M::TYPE);
}

// `value`, times or over the tensor scale of an element's line. Floats have one only if they were decoded.
template <typename M, typename E = Element>
__device__ float with_tensor_scale(float value, const char* tensor_scale, E e) {
  if constexpr (!M::HAS_TENSOR_SCALE) return value;
  const float factor = at<float>(tensor_scale + M::tensor_scale_at(e) * sizeof(float));
  return M::DIVIDES ? __fdiv_rn(value, factor) : multiply_floats(value, factor);
}

// COUNT codes from this item of a buffer on, the first in the lowest bits.
template <unsigned COUNT, unsigned BITS, typename Offset>
__device__ unsigned load_codes(const char* buffer, Offset item) {
  const Offset bit = item * BITS;
  const unsigned codes = at<Run<(COUNT * BITS + 7) / 8>>(buffer + (bit >> 3)).word[0];
  return COUNT * BITS < 8 ? codes >> (bit & 7) : codes;
}

template <typename M>
struct Reader {
  const char *values, *scales, *tensor_scale;

  // What an element's code is multiplied by, rounded as the CPU rounds it.
  template <bool SCALED = true, typename E = Element>
  __device__ float scale(E e) const {
    const float block = scale_value<M::SCALE>(load_scale_bits<M::SCALE>(scales, M::scales_at(e)));
    return SCALED ? with_tensor_scale<M>(block, tensor_scale, e) : block;
  }

  template <bool SCALED = true, typename E = Element>
  __device__ auto read(E e) const {
    if constexpr (M::QUANTIZED) {
      const unsigned code = load_codes<1, bits_of(M::CODE)>(values, M::values_at(e));
      return multiply_floats(code_value<M::CODE>(code), scale<SCALED>(e));
    } else {
      return load_float<M::TYPE>(address_of<M>(values, e));
    }
  }
};
