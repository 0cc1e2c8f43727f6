// The FP8 warpgroup MMA: a slab of A times a tile of B, both read from swizzled shared memory.
#pragma once

#include "gemm/persistent/mma.cuh"

namespace fp8gemm::persistent {

template <class T>
class Fp8Mma {
 public:
  using Fragment = typename T::Fragment;

  CUTLASS_DEVICE Fp8Mma(Stage<T> const& first_stage, int warp)
      : a_(first_stage.a + T::slab_row(warp, 0) * kBlockK), b_(first_stage.b) {}

  // Starts sums = a b^T for a fragment over one stage, on top of the old value if `accumulate`.
  CUTLASS_DEVICE void start(Fragment& sums, int slot, int fragment, bool accumulate) const {
#pragma unroll
    for (int k = 0; k < kBlockK; k += kDepth) {
      issue(a_.at(slot, T::slab_of(fragment) * kSlabRows * kBlockK + k),
            b_.at(slot, T::set_of(fragment) * T::kTileN * kBlockK + k), sums, accumulate || k != 0,
            std::make_index_sequence<T::kFragmentSize>());
    }
  }

 private:
  static constexpr int kDepth = 32;
  using Shape = cute::Shape<cute::Int<kSlabRows>, cute::Int<T::kTileN>, cute::Int<kDepth>>;
  using Instruction =
      decltype(cute::SM90::GMMA::ss_op_selector<typename T::ElementA, typename T::ElementB, float,
                                                Shape>());
  static_assert(std::extent_v<typename Instruction::CRegisters> == T::kFragmentSize,
                "One instruction must span the tile's width.");

  template <size_t... kIndices>
  CUTLASS_DEVICE static void issue(uint64_t a, uint64_t b, Fragment& fragment, bool accumulate,
                                   std::index_sequence<kIndices...>) {
    Instruction::fma(
        a, b, fragment[kIndices]...,
        accumulate ? cute::SM90::GMMA::ScaleOut::One : cute::SM90::GMMA::ScaleOut::Zero);
  }

  Descriptors<T> a_, b_;
};

}  // namespace fp8gemm::persistent
