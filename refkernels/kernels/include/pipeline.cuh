// A ring of stages in shared memory, which producer warps fill and consumer warps empty. It needs
// the mbarriers of hopper.cuh, and so sm_90 or later.
//
// Every thread keeps its own `Pipeline`, and walks the same steps:
//
//   producer                                   consumer
//   pipeline.wait_until_empty();               pipeline.wait_until_full();
//   start copies to pipeline.stage,            multiply pipeline.stage
//     which arrive at pipeline.full()          pipeline.release();
//   pipeline.advance();                        pipeline.advance();

// A place in a ring. The parity flips at each lap.
template <unsigned STAGES>
struct Ring {
  unsigned stage = 0, parity = 0;

  __device__ void advance() {
    if (++stage == STAGES) stage = 0, parity ^= 1;
  }
};

template <unsigned STAGES>
struct Pipeline : Ring<STAGES> {
  unsigned mbarriers;  // a shared address, with 16 bytes for each stage

  // Every thread of the block makes one, together. A stage is full after `arrivals` arrivals and
  // the bytes that they expect, and empty once `consumer_warps` warps have released it.
  __device__ Pipeline(unsigned mbarriers, unsigned arrivals, unsigned consumer_warps)
      : mbarriers(mbarriers) {
    if (threadIdx.x < STAGES) {
      init_mbarrier(full(threadIdx.x), arrivals);
      init_mbarrier(empty(threadIdx.x), consumer_warps);
      publish_mbarriers();
    }
    __syncthreads();  // nobody uses an mbarrier before it is made
  }

  __device__ unsigned full(unsigned stage) const { return mbarriers + 16 * stage; }
  __device__ unsigned empty(unsigned stage) const { return full(stage) + 8; }
  __device__ unsigned full() const { return full(this->stage); }

  // This waits for the previous lap, so on the first it passes at once. A parity tells only two laps
  // apart, so every lane that waits must arrive itself, or meet the one that does before it arrives.
  __device__ void wait_until_empty() const { wait_for_phase(empty(this->stage), this->parity ^ 1); }
  __device__ void wait_until_full() const { wait_for_phase(full(), this->parity); }

  // A whole warp calls this, once its wgmmas have finished with the stage.
  __device__ void release() const {
    __syncwarp();  // one lane's arrival then orders the reads of all
    if (threadIdx.x % 32 == 0) arrive(empty(this->stage));
  }
};
