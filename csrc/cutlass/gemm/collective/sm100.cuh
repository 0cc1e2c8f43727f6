// The collective family on data-centre Blackwell: CUTLASS's tensor-memory kernels.
// It has been compiled but never run.
#pragma once

#include "gemm/collective/gemm.cuh"

namespace fp8gemm::sm100 {

namespace gemm = cutlass::gemm;

// With strides known only at run time, CUTLASS copies block scales with a whole warp, bounded by
// the tensor and not by the tile. Where a tile has fewer scales, the other lanes would fill the
// next stage. This gives a mainloop copies with no more lanes than scales.
template <class Mainloop, int kScalesA, int kScalesB>
struct WithNarrowCopies;

template <int kScales>
using ScaleCopy = decltype(cute::make_tiled_copy(
    cute::Copy_Atom<cute::SM80_CP_ASYNC_CACHEALWAYS<float>, float>{},
    cute::Layout<cute::Shape<cute::Int<std::min(kScales, kWarpThreads)>>>{},
    cute::Layout<cute::Shape<cute::_1>>{}));

template <class Policy, class Tile, class A, class StridesA, class B, class StridesB, class Mma,
          class CopyA, class WideA, class LayoutA, class CopyB, class WideB, class LayoutB,
          int kScalesA, int kScalesB>
struct WithNarrowCopies<
    gemm::collective::CollectiveMma<Policy, Tile, A, StridesA, B, StridesB, Mma,
                                    cute::tuple<CopyA, WideA>, LayoutA, void, cute::identity,
                                    cute::tuple<CopyB, WideB>, LayoutB, void, cute::identity>,
    kScalesA, kScalesB> {
  using type = gemm::collective::CollectiveMma<
      Policy, Tile, A, StridesA, B, StridesB, Mma, cute::tuple<CopyA, ScaleCopy<kScalesA>>, LayoutA,
      void, cute::identity, cute::tuple<CopyB, ScaleCopy<kScalesB>>, LayoutB, void, cute::identity>;
};

template <class T>
struct CollectiveTags : collective::DefaultTags {
  // A tile of 256 rows spans a pair of SMs. Groups have none.
  template <class OneSm, class TwoSms, class Grouped>
  using Pick =
      std::conditional_t<T::kGrouped, Grouped, std::conditional_t<T::kTileM == 256, TwoSms, OneSm>>;

  // FP32 block scales are applied by ordinary arithmetic, and so exactly.
  using Blockwise = Pick<gemm::KernelTmaWarpSpecializedBlockwise1SmSm100,
                         gemm::KernelTmaWarpSpecializedBlockwise2SmSm100,
                         gemm::KernelPtrArrayTmaWarpSpecializedBlockwise1SmSm100>;
  using Micro = Pick<gemm::KernelTmaWarpSpecialized1SmBlockScaledSm100,
                     gemm::KernelTmaWarpSpecialized2SmBlockScaledSm100,
                     gemm::KernelPtrArrayTmaWarpSpecialized1SmBlockScaledSm100>;
  using Plain = Pick<gemm::KernelTmaWarpSpecialized1SmSm100, gemm::KernelTmaWarpSpecialized2SmSm100,
                     gemm::KernelPtrArrayTmaWarpSpecialized1SmSm100>;

  using Arch = cutlass::arch::Sm100;
  static constexpr int kSharedBytes = 227 * 1024;
  using MainloopSchedule = std::conditional_t<T::kBlockScaled, Blockwise,
                                              std::conditional_t<T::kMicroscaled, Micro, Plain>>;
  using EpilogueSchedule =
      Pick<cutlass::epilogue::TmaWarpSpecialized1Sm, cutlass::epilogue::TmaWarpSpecialized2Sm,
           cutlass::epilogue::PtrArrayTmaWarpSpecialized1Sm>;
  // The default scheduler launches a block per tile, and so cannot honour an SM carve-out.
  using TileScheduler = gemm::StaticPersistentScheduler;

  template <class BuiltMainloop>
  using Mainloop = typename std::conditional_t<
      T::kBlockScaled,
      WithNarrowCopies<BuiltMainloop, std::min(T::kTileM, 128) / std::max(T::kBlockRowsA, 1),
                       T::kTileN / std::max(T::kBlockRowsB, 1)>,
      std::common_type<BuiltMainloop>>::type;
};

template <class Spec>
using CollectiveGemm = collective::CollectiveGemm<Oriented<Spec>, CollectiveTags<Oriented<Spec>>>;

}  // namespace fp8gemm::sm100
