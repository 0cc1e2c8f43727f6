// The collective family on GeForce and RTX PRO Blackwell. It has run only on Hopper: see
// stand_in.cuh.
#pragma once

#include "gemm/collective/stand_in.cuh"

namespace fp8gemm::sm120 {

// CUTLASS 4.2.0's grouped blockwise mainloop rewrites descriptors that loads in flight may still
// read. Its siblings wait for those first.
template <class Built>
struct WaitingForLoads : Built {
  template <class... Arguments>
  CUTLASS_DEVICE void tensormaps_cp_fence_release(Arguments&&... arguments) {
    if (cute::elect_one_sync()) {
      cute::tma_desc_commit_group();
      cute::tma_desc_wait_group();
    }
    Built::tensormaps_cp_fence_release(arguments...);
  }
};

template <class T, class Built>
struct Mended {
  // Before 4.4.0, only the sizes of the buffers before them align the microscales for TMA.
  static constexpr bool aligns_microscales() {
    if constexpr (T::kMicroscaled) {
      using Storage = typename Built::TensorStorage;
      return (sizeof(Storage::smem_B) | sizeof(Storage::smem_SFA)) % 128 == 0;
    }
    return true;
  }
  static_assert(aligns_microscales(), "TMA cannot write this tile's microscales.");

  using type = std::conditional_t<T::kGrouped && T::kBlockScaled, WaitingForLoads<Built>, Built>;
};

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
  using Mainloop = typename Mended<T, typename WithStandIn<BuiltMainloop>::type>::type;
#else
  template <class BuiltMainloop>
  using Mainloop = typename Mended<T, BuiltMainloop>::type;
#endif
};

template <class Spec>
using CollectiveGemm = collective::CollectiveGemm<Oriented<Spec>, CollectiveTags<Oriented<Spec>>>;

}  // namespace fp8gemm::sm120
