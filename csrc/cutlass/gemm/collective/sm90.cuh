// The collective family on Hopper: CUTLASS's TMA warp-specialised kernels.
#pragma once

#include "gemm/collective/gemm.cuh"

namespace fp8gemm::sm90 {

namespace gemm = cutlass::gemm;

template <class T>
struct CollectiveTags : collective::DefaultTags {
  template <class Pingpong, class Cooperative, class GroupedCooperative>
  using BySchedule = std::conditional_t<
      T::kGrouped, GroupedCooperative,
      std::conditional_t<T::kSchedule == Schedule::kPingpong, Pingpong, Cooperative>>;

  using Blockwise = BySchedule<gemm::KernelTmaWarpSpecializedPingpongFP8Blockwise,
                               gemm::KernelTmaWarpSpecializedCooperativeFP8Blockwise,
                               gemm::KernelPtrArrayTmaWarpSpecializedCooperativeFP8Blockwise>;
  using Fast = BySchedule<gemm::KernelTmaWarpSpecializedPingpongFP8FastAccum,
                          gemm::KernelTmaWarpSpecializedCooperativeFP8FastAccum,
                          gemm::KernelPtrArrayTmaWarpSpecializedCooperativeFP8FastAccum>;
  using Accurate =
      BySchedule<gemm::KernelTmaWarpSpecializedPingpong, gemm::KernelTmaWarpSpecializedCooperative,
                 gemm::KernelPtrArrayTmaWarpSpecializedCooperative>;

  using Arch = cutlass::arch::Sm90;
  static constexpr int kSharedBytes = 227 * 1024;
  using MainloopSchedule = std::conditional_t<T::kBlockScaled, Blockwise,
                                              std::conditional_t<T::kFastAccum, Fast, Accurate>>;
  using EpilogueSchedule = BySchedule<cutlass::epilogue::TmaWarpSpecialized,
                                      cutlass::epilogue::TmaWarpSpecializedCooperative,
                                      cutlass::epilogue::PtrArrayTmaWarpSpecializedCooperative>;
  using TileScheduler =
      std::conditional_t<T::kStreamK, gemm::StreamKScheduler, gemm::PersistentScheduler>;
  static constexpr bool kPromotesByInterval = !T::kFastAccum && !T::kBlockScaled;
};

template <class Spec>
using CollectiveGemm = collective::CollectiveGemm<Oriented<Spec>, CollectiveTags<Oriented<Spec>>>;

}  // namespace fp8gemm::sm90
