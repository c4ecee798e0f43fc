// Copies x, of any strides, into the order in which many_rows decodes the weights, with zeros past
// k. TMA cannot reorder anything finer than 16 bytes. With hundreds of rows, doing it here once is
// cheaper than doing it in every block that needs them.

extern "C" __global__ void __launch_bounds__(256) arrange_x(const char* x, char* arranged, unsigned m) {
  const Thread t = this_thread<1>();
  wait_for_earlier_kernels<DEPENDENT>();
  Vector words[4] = {};
#pragma unroll
  for (unsigned quad = 0; quad < 4; ++quad) {
#pragma unroll
    for (unsigned piece = 0; piece < sizeof(Vector) / X_BYTES; ++piece) {
      if (x_inside(t, quad, piece, m)) load_piece<X_BYTES>(words[quad], piece, x + x_at(t, quad, piece));
    }
  }
#pragma unroll
  for (unsigned pair = 0; pair < 4; ++pair) {
    if (arranged_inside(t, pair, m)) at<Vector>(arranged + arranged_at(t, pair)) = same_pair(words, pair);
  }
}
