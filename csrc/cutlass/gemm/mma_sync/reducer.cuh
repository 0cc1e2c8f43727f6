// The reducer for stream-K. Blocks that share a tile leave their sums in a workspace, and whichever
// finishes last adds them up in the order of K. So none waits, and every run gives the same bits.
#pragma once

#include "common/barrier.cuh"
#include "gemm/mma_sync/scheduler.cuh"
#include "gemm/mma_sync/traits.cuh"

namespace fp8gemm::mma_sync {

template <class T>
struct Reducer {
  static constexpr int kTileSize = T::kTileM * T::kTileN;

  float* partials;     // Two tiles per block, since a stretch meets at most two.
  unsigned* arrivals;  // One per streamed tile, zero at launch.

  static constexpr int64_t partial_bytes(int blocks) {
    return 2 * sizeof(float) * kTileSize * blocks;
  }

  // Returns whether this block now holds the complete sums.
  CUTLASS_DEVICE bool reduce(Work const& work, int index, typename T::Sums& sums) const {
    int const first = work.first_sharer(index), last = work.last_sharer(index);
    auto partial_of = [&](int block) {
      bool const second = int64_t(block) * work.stretch < work.start_of(index);
      return partials + (2 * block + second) * kTileSize + threadIdx.x;
    };
    float* const own = partial_of(blockIdx.x);
#pragma unroll
    for (int i = 0; i < cute::size(sums); ++i) __stcg(own + i * T::kThreads, sums(i));
    __threadfence();
    sync_block();
    unsigned* const count = arrivals + (index - work.whole_tiles);
    if (!__syncthreads_or(threadIdx.x == 0 && atomicAdd(count, 1) == last - first)) return false;
    __threadfence();

    cute::clear(sums);
    for (int block = first; block <= last; ++block) {
      float const* const partial = partial_of(block);
#pragma unroll
      for (int i = 0; i < cute::size(sums); ++i) sums(i) += __ldcg(partial + i * T::kThreads);
    }
    return true;
  }
};

}  // namespace fp8gemm::mma_sync
