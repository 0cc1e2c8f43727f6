// The collective family on Hopper: CUTLASS's TMA warp-specialised kernels.
#pragma once

#include "gemm/collective/gemm.cuh"

namespace fp8gemm::sm90 {

template <class T>
struct CollectiveTags : DefaultTags {
  static constexpr bool kPingpong = T::kSchedule == Schedule::kPingpong;
  template <class Pingpong, class Cooperative>
  using BySchedule = std::conditional_t<kPingpong, Pingpong, Cooperative>;

  using Blockwise = BySchedule<cutlass::gemm::KernelTmaWarpSpecializedPingpongFP8Blockwise,
                               cutlass::gemm::KernelTmaWarpSpecializedCooperativeFP8Blockwise>;
  using Fast = BySchedule<cutlass::gemm::KernelTmaWarpSpecializedPingpongFP8FastAccum,
                          cutlass::gemm::KernelTmaWarpSpecializedCooperativeFP8FastAccum>;
  using Accurate = BySchedule<cutlass::gemm::KernelTmaWarpSpecializedPingpong,
                              cutlass::gemm::KernelTmaWarpSpecializedCooperative>;

  using Arch = cutlass::arch::Sm90;
  static constexpr int kSharedBytes = 227 * 1024;
  using MainloopSchedule = std::conditional_t<T::kBlockScaled, Blockwise,
                                              std::conditional_t<T::kFastAccum, Fast, Accurate>>;
  using EpilogueSchedule = BySchedule<cutlass::epilogue::TmaWarpSpecialized,
                                      cutlass::epilogue::TmaWarpSpecializedCooperative>;
  using TileScheduler = std::conditional_t<T::kStreamK, cutlass::gemm::StreamKScheduler,
                                           cutlass::gemm::PersistentScheduler>;
  static constexpr bool kPromotesByInterval = !T::kFastAccum;

  // Stream-K does not compile with the waits before CUTLASS 4.2.2, and the cooperative kernel's
  // scale loader has none.
#ifdef CUTLASS_ENABLE_GDC_FOR_SM90
  static constexpr bool kWaitsForPrecedingKernel = kPingpong || !T::kBlockScaled;
#endif
};

template <class Spec>
using CollectiveGemm = fp8gemm::CollectiveGemm<Oriented<Spec>, CollectiveTags<Oriented<Spec>>>;

}  // namespace fp8gemm::sm90
