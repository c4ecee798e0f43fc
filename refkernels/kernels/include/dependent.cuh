// Programmatic dependent launch, from sm_90. A kernel that is compiled with DEPENDENT is launched so
// that it may start while the kernel before it on the stream still runs, which hides its start-up.
//
// That earlier kernel may be writing any operand, the weights included, or reading what this one
// writes. So until it calls this function a thread neither reads nor writes global memory. It may
// set up shared memory, and prefetch to L2, which later writes keep up to date.

template <bool DEPENDENT>
__device__ void wait_for_earlier_kernels() {
  if constexpr (DEPENDENT) {
    asm volatile("griddepcontrol.wait;" ::: "memory");
    asm volatile("griddepcontrol.launch_dependents;");  // the next kernel may now start up
  }
}
