// The collective family on data-centre Blackwell: CUTLASS's tensor-memory kernels.
// It has been compiled but never run.
#pragma once

#include "gemm/collective/gemm.cuh"

namespace fp8gemm::sm100 {

template <class T>
struct CollectiveTags : DefaultTags {
  // A tile of 256 rows spans a pair of SMs.
  template <class OneSm, class TwoSms>
  using BySms = std::conditional_t<T::kTileM == 256, TwoSms, OneSm>;

  // FP32 block scales are applied by ordinary arithmetic, and so exactly.
  using Blockwise = BySms<cutlass::gemm::KernelTmaWarpSpecializedBlockwise1SmSm100,
                          cutlass::gemm::KernelTmaWarpSpecializedBlockwise2SmSm100>;
  using Micro = BySms<cutlass::gemm::KernelTmaWarpSpecialized1SmBlockScaledSm100,
                      cutlass::gemm::KernelTmaWarpSpecialized2SmBlockScaledSm100>;
  using Plain = BySms<cutlass::gemm::KernelTmaWarpSpecialized1SmSm100,
                      cutlass::gemm::KernelTmaWarpSpecialized2SmSm100>;

  using Arch = cutlass::arch::Sm100;
  static constexpr int kSharedBytes = 227 * 1024;
  using MainloopSchedule = std::conditional_t<T::kBlockScaled, Blockwise,
                                              std::conditional_t<T::kMicroscaled, Micro, Plain>>;
  using EpilogueSchedule =
      BySms<cutlass::epilogue::TmaWarpSpecialized1Sm, cutlass::epilogue::TmaWarpSpecialized2Sm>;
  // The default scheduler launches a block per tile, and so cannot honour an SM carve-out.
  using TileScheduler = cutlass::gemm::StaticPersistentScheduler;
};

template <class Spec>
using CollectiveGemm = fp8gemm::CollectiveGemm<Oriented<Spec>, CollectiveTags<Oriented<Spec>>>;

}  // namespace fp8gemm::sm100
