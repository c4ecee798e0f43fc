// Adding sums across a cluster, from sm_90. A cluster of one block compiles for every card.
//
//   write the block's own shared memory
//   sync_cluster();
//   read the other blocks' shared memory, at addresses from in_block()
//   cluster_arrive();
//   cluster_wait();       and only then overwrite the block's own, or exit

// Orders the thread's earlier reads and writes, at the price of a fence for the whole card.
template <unsigned CLUSTER>
__device__ void cluster_arrive() {
  if constexpr (CLUSTER > 1) asm volatile("barrier.cluster.arrive.release;" ::: "memory");
}

// Orders nothing, so it is for a thread that has nothing to order or has fenced it already.
template <unsigned CLUSTER>
__device__ void cluster_arrive_relaxed() {
  if constexpr (CLUSTER > 1) asm volatile("barrier.cluster.arrive.relaxed;" ::: "memory");
}

template <unsigned CLUSTER>
__device__ void cluster_wait() {
  if constexpr (CLUSTER > 1) asm volatile("barrier.cluster.wait;" ::: "memory");
}

// Publishes a block's writes to its own shared memory, and no others. That narrow fence came with
// CUDA 12.8.
template <unsigned CLUSTER>
__device__ void sync_cluster() {
  if constexpr (CLUSTER == 1) __syncthreads();
#if __CUDACC_VER_MAJOR__ * 100 + __CUDACC_VER_MINOR__ >= 1208
  if constexpr (CLUSTER > 1) asm volatile("fence.release.sync_restrict::shared::cta.cluster;" ::: "memory");
  cluster_arrive_relaxed<CLUSTER>();
#else
  cluster_arrive<CLUSTER>();
#endif
  cluster_wait<CLUSTER>();
}

// The address of the same place in block `rank` of the cluster.
template <unsigned CLUSTER>
__device__ unsigned in_block(unsigned rank, unsigned address) {
  if constexpr (CLUSTER > 1) asm("mapa.shared::cluster.u32 %0, %0, %1;" : "+r"(address) : "r"(rank));
  return address;
}

template <unsigned CLUSTER>
__device__ float load_from_cluster(unsigned from) {
  float value;
  if constexpr (CLUSTER > 1) {
    asm volatile("ld.shared::cluster.f32 %0, [%1];" : "=f"(value) : "r"(from) : "memory");
  } else {
    asm volatile("ld.shared.f32 %0, [%1];" : "=f"(value) : "r"(from) : "memory");
  }
  return value;
}

__device__ Vector load_cluster_vector(unsigned from) {
  Vector v;
  asm volatile("ld.shared::cluster.v4.u32 {%0, %1, %2, %3}, [%4];"
               : "=r"(v.word[0]), "=r"(v.word[1]), "=r"(v.word[2]), "=r"(v.word[3])
               : "r"(from)
               : "memory");
  return v;
}
