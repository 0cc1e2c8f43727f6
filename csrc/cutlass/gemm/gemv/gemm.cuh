// The gemv family: FP4 or FP6 weights times a few bf16 tokens.
//
// Decoding sets the pace there, so every SM gets the same number of rows, whatever that is, and
// all of its warps decode.
#pragma once

#include "common/dependent_launch.cuh"
#include "common/launch.cuh"
#include "gemm/gemv/epilogue.cuh"
#include "gemm/gemv/mainloop.cuh"

namespace fp8gemm::gemv {

template <class Spec>
struct Params {
  Gemm gemm;
  Scheduler<Traits<Spec>> scheduler;
  int prefetch;  // How many runs of each row go to L2 ahead of the dependency wait.
};

template <class T>
CUTLASS_DEVICE void compute_tile(Gemm const& gemm, Tile const& tile, int prefetch,
                                 typename T::WarpMemory* warps) {
  int const warp = __shfl_sync(~0u, threadIdx.x / kWarpThreads, 0);
  Loader<T> const loader(gemm, tile, warps[warp].stages);
  Mainloop<T> const mainloop(loader, warps[warp].stages, warp);
  typename T::Accumulators sums = {};

  loader.prefetch(prefetch);
  wait_for_preceding_kernel();
  mainloop.fill_stages();
  Epilogue<T> const epilogue(gemm, tile);
  release_following_kernel();
  mainloop.run(gemm.k, sums);
  epilogue.run(sums, warps, warp);
}

template <class Spec, class T = Traits<Spec>>
__global__ void __launch_bounds__(kThreads, 2)
    gemm_kernel(__grid_constant__ Params<Spec> const params) {
  extern __shared__ __align__(128) uint8_t memory[];
  for (int index = blockIdx.x; index < params.scheduler.size(); index += gridDim.x) {
    if (index != blockIdx.x) sync_block();
    compute_tile<T>(params.gemm, params.scheduler[index], params.prefetch,
                    reinterpret_cast<typename T::WarpMemory*>(memory));
  }
}

template <class Spec>
class Gemv {
 public:
  using Arguments = Gemm;

  Error plan(Gemm const& given, Options const& options, int64_t&) {
    Gemm const gemm = T::orient(given);
    constexpr int64_t kPrefetchBytes = 3 << 20;  // More would hold up the running kernel.
    if (gemm.k > INT_MAX / 4) return "K is too long for microscales";
    if (gemm.a.rows * gemm.a.pitch / kVectorBytes > UINT_MAX) return "the weights span over 64 GiB";
    int64_t const tiles = (gemm.a.rows / T::kTileM + 1) * (gemm.b.rows / T::kTileN + 1);
    if (tiles > INT_MAX / 2) return "the problem has too many tiles";
    dependent_launch_ = options.dependent_launch;
    params_.scheduler = {gemm, options.sm_count};
    blocks_ = std::min<int>(params_.scheduler.size(), options.sm_count);
    int64_t const steps = kPrefetchBytes / (gemm.a.rows * T::kRowVectors * kVectorBytes);
    params_.prefetch = dependent_launch_ ? kRuns * std::min(steps, gemm.k / kStepK) : 0;
    return describe(
        cudaFuncSetAttribute(kKernel, cudaFuncAttributeMaxDynamicSharedMemorySize, kSharedBytes));
  }

  Error launch(Gemm const& gemm, void*, cudaStream_t stream) const {
    Params<Spec> params = params_;
    params.gemm = T::orient(gemm);
    return Queue{stream, dependent_launch_}.launch(kKernel, params, blocks_, kThreads,
                                                   kSharedBytes);
  }

 private:
  using T = Traits<Spec>;
  static constexpr auto kKernel = gemm_kernel<Spec>;
  static constexpr int kSharedBytes = kWarps * sizeof(typename T::WarpMemory);

  Params<Spec> params_{};
  int blocks_ = 0;
  bool dependent_launch_ = false;
};

}  // namespace fp8gemm::gemv
