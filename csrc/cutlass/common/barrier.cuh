// Barriers and fences. CUTLASS 4.2.0's own let a compiler move memory accesses across them, and
// have the scope of a block even where they signal to another.
#pragma once

#include "common/ptx.cuh"

namespace fp8gemm {

// In a stress test, warps dawdle on both sides of every barrier, which brings out races.
CUTLASS_DEVICE void random_delay() {
#ifdef FP8GEMM_RANDOM_DELAYS
  uint32_t const bits = (uint32_t(clock()) + threadIdx.x / 32 + blockIdx.z) * 0x9E3779B1u;
  __nanosleep(bits >> 29 == 0 ? bits >> 16 & 0xFFF : 0);  // One time in eight, up to 4 us.
#endif
}

// Whose accesses a wait has to be ordered after.
enum class Scope { kBlock, kCluster };

// An mbarrier. A phase ends once all its arrivals, and all the bytes that they expect, have come.
class Barrier {
 public:
  CUTLASS_DEVICE void initialise(int arrivals) {
    asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(address()), "r"(arrivals)
                 : "memory");
  }

  template <Scope kScope = Scope::kBlock>
  CUTLASS_DEVICE void wait(uint32_t phase) const {
    constexpr uint32_t kSleepNanoseconds = 10'000'000;  // At most: the phase's end wakes a warp.
#define FP8GEMM_WAIT(ordering, then)                                                              \
  asm volatile("{ .reg .pred done; again: mbarrier.try_wait.parity" ordering                      \
               ".shared::cta.b64 done, [%0], %1, %2; @done bra past; bra again; past: " then " }" \
               :                                                                                  \
               : "r"(address()), "r"(phase), "r"(kSleepNanoseconds)                               \
               : "memory")
    if constexpr (kScope == Scope::kBlock) {
      FP8GEMM_WAIT(".acquire.cta", "");
    } else {  // Acquiring more than shared memory would empty the L1 cache.
      FP8GEMM_WAIT(".relaxed.cluster", "fence.acquire.sync_restrict::shared::cluster.cluster;");
    }
#undef FP8GEMM_WAIT
    random_delay();
  }

  CUTLASS_DEVICE void arrive() {
    random_delay();
    asm volatile("mbarrier.arrive.release.cta.shared::cta.b64 _, [%0];" ::"r"(address())
                 : "memory");
  }

  CUTLASS_DEVICE void arrive_and_expect(int bytes) {
    random_delay();
    asm volatile(
        "mbarrier.arrive.expect_tx.release.cta.shared::cta.b64 _, [%0], %1;" ::"r"(address()),
        "r"(bytes)
        : "memory");
  }

  // Arrives once this thread's cp.async copies have landed.
  CUTLASS_DEVICE void arrive_after_copies() {
    random_delay();
    asm volatile("cp.async.mbarrier.arrive.noinc.shared::cta.b64 [%0];" ::"r"(address())
                 : "memory");
  }

  // Arrives at this barrier's twin in the block of that rank. By itself that orders only accesses
  // which are known to have completed; others need release_to_cluster first.
  CUTLASS_DEVICE void arrive_at(int rank) {
    random_delay();
    asm volatile("mbarrier.arrive.relaxed.cluster.shared::cluster.b64 _, [%0];" ::"r"(
                     ptx::in_block(rank, address()))
                 : "memory");
  }

  CUTLASS_DEVICE uint32_t address() const { return ptx::shared_address(&state_); }
  CUTLASS_DEVICE uint64_t* word() { return &state_; }

 private:
  uint64_t state_;
};

// Orders this thread's accesses to its block's shared memory before a following arrive_at.
CUTLASS_DEVICE void release_to_cluster() {
  asm volatile("fence.release.sync_restrict::shared::cta.cluster;" ::: "memory");
}

// Orders this thread's accesses to shared memory before later ones by TMA or the tensor cores.
CUTLASS_DEVICE void release_to_async_proxy() {
  asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
}

// Other blocks may use the barriers that this thread initialised after the next sync_cluster.
CUTLASS_DEVICE void release_new_barriers() {
  asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory");
}

CUTLASS_DEVICE void sync_cluster() {
  asm volatile("barrier.cluster.arrive.relaxed.aligned; barrier.cluster.wait.acquire.aligned;" ::
                   : "memory");
  random_delay();
}

CUTLASS_DEVICE void sync_block() {
  __syncthreads();
  random_delay();
}

// Barrier 0 is sync_block's.
template <int kThreads>
CUTLASS_DEVICE void sync_named(int barrier) {
  asm volatile("bar.sync %0, %1;" ::"r"(barrier + 1), "n"(kThreads) : "memory");
  random_delay();
}

template <int kThreads>
CUTLASS_DEVICE void arrive_at_named(int barrier) {
  random_delay();
  asm volatile("bar.arrive %0, %1;" ::"r"(barrier + 1), "n"(kThreads) : "memory");
}

}  // namespace fp8gemm
