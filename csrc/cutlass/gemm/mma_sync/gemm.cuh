// The mma_sync family: a kernel on the warp-level FP8 MMA, for Ada and for some groups on
// Blackwell. It has run only on Hopper, which checks all but the precision of Ada's tensor cores.
#pragma once

#include <climits>

#include "common/dependent_launch.cuh"
#include "common/launch.cuh"
#include "gemm/mma_sync/gated_epilogue.cuh"
#include "gemm/mma_sync/mainloop.cuh"
#include "gemm/mma_sync/reducer.cuh"

namespace fp8gemm::mma_sync {

template <class T>
struct Params {
  Gemm gemm;
  Work work;
  Reducer<T> reducer;
  std::conditional_t<T::kGated, GatedEpilogue<T>, Epilogue<T>> epilogue;
};

template <class Spec, class T = Traits<Spec>>
__global__ void __launch_bounds__(T::kThreads, 1)
    gemm_kernel(__grid_constant__ Params<T> const params) {
  extern __shared__ __align__(128) uint8_t memory[];
  auto& shared = *reinterpret_cast<typename T::Shared*>(memory);
  wait_for_preceding_kernel();
  release_following_kernel();
  Gemm const& gemm = params.gemm;
  Scheduler<T> scheduler(gemm, params.work);
  Tile tile;
  for (int shared_index; scheduler.next(tile, shared_index);) {
    typename T::Sums sums;
    run_mainloop<T>(gemm.a, gemm.b, tile, shared, sums);
    if constexpr (T::kGated) {  // Shared memory has no room for both weights at once.
      typename T::Sums up;
      run_mainloop<T>(gemm.a, gemm.gate.up, tile, shared, up);
      params.epilogue.run(gemm, tile, sums, up, shared.staging);
    } else if (shared_index < 0 || params.reducer.reduce(params.work, shared_index, sums)) {
      params.epilogue.run(gemm, tile, sums, shared.staging);
    }
  }
}

template <class Spec>
class MmaSyncGemm {
 public:
  using Arguments = Gemm;

  Error plan(Gemm const& gemm, Options const& options, int64_t& workspace) {
    constexpr int kShortestStretch = 4;  // Below this, sharing a tile costs more than it saves.
    int64_t const tiles_m = cute::ceil_div(gemm.a.rows, T::kTileM);
    int64_t const tiles_n = cute::ceil_div(gemm.b.rows, T::kTileN);
    int64_t const tiles = tiles_m * tiles_n * gemm.batches;  // At most, if they are grouped.
    if (tiles > INT_MAX / 2) return "the problem has too many tiles";

    int64_t const streamed = options.stream_k ? tiles % options.sm_count : 0;
    int64_t const k_blocks = cute::ceil_div(gemm.k, kBlockK);
    int64_t const stretch = cute::ceil_div(streamed * k_blocks, options.sm_count);
    work_.order = TileOrder(gemm.batches, tiles_m, tiles_n, options.swizzle, options.raster);
    work_.band_width = options.swizzle;
    work_.k_blocks = k_blocks;
    work_.whole_tiles = tiles - streamed;
    work_.stretch = streamed ? std::min(std::max<int64_t>(stretch, kShortestStretch), k_blocks) : 0;
    blocks_ = streamed ? options.sm_count : std::min(tiles, options.sm_count);
    overlap_ = options.dependent_launch;
    workspace = streamed ? Reducer<T>::partial_bytes(blocks_) + blocks_ * sizeof(unsigned) : 0;
    return describe(cudaFuncSetAttribute(gemm_kernel<Spec>,
                                         cudaFuncAttributeMaxDynamicSharedMemorySize,
                                         sizeof(typename T::Shared)));
  }

  Error launch(Gemm const& gemm, void* workspace, cudaStream_t stream) const {
    Params<T> params{gemm, work_, {}, {gemm}};
    if (work_.stretch != 0) {
      auto* const arrivals = static_cast<char*>(workspace) + Reducer<T>::partial_bytes(blocks_);
      params.reducer = {static_cast<float*>(workspace), reinterpret_cast<unsigned*>(arrivals)};
      FP8GEMM_TRY(cudaMemsetAsync(arrivals, 0, blocks_ * sizeof(unsigned), stream));
    }
    return Queue{stream, overlap_}.launch(gemm_kernel<Spec>, params, blocks_, T::kThreads,
                                          sizeof(typename T::Shared));
  }

 private:
  using T = Traits<Spec>;
  static_assert(sizeof(typename T::Shared) <= kSharedBytes);

  Work work_;
  int blocks_;
  bool overlap_;
};

}  // namespace fp8gemm::mma_sync
