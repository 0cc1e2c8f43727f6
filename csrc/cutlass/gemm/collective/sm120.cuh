// The collective family on GeForce and RTX PRO Blackwell. It has run only on Hopper: see
// stand_in.cuh.
#pragma once

#include "gemm/collective/stand_in.cuh"

namespace fp8gemm::sm120 {

// Cooperative only: the pingpong kernel lacks a scheduler fence before CUTLASS 4.4.0.
template <class T>
struct CollectiveTags : collective::DefaultTags {
  using Arch = cutlass::arch::Sm120;
  static constexpr int kSharedBytes = 99 * 1024;
  // For groups of MXFP8 the builder takes no tag but the automatic one, which is cooperative.
  using MainloopSchedule = std::conditional_t<
      T::kBlockScaled, cutlass::gemm::KernelTmaWarpSpecializedBlockwiseCooperativeSm120,
      std::conditional_t<T::kGrouped, cutlass::gemm::collective::KernelScheduleAuto,
                         cutlass::gemm::KernelTmaWarpSpecializedCooperative>>;
  using EpilogueSchedule = cutlass::epilogue::collective::EpilogueScheduleAuto;
  // The default scheduler launches a block per tile, and so cannot honour an SM carve-out.
  using TileScheduler = cutlass::gemm::StaticPersistentScheduler;

#ifdef FP8GEMM_ON_HOPPER
  template <class BuiltMainloop>
  using Mainloop = typename WithStandIn<BuiltMainloop>::type;
#endif
};

template <class Spec>
using CollectiveGemm = collective::CollectiveGemm<Oriented<Spec>, CollectiveTags<Oriented<Spec>>>;

}  // namespace fp8gemm::sm120
