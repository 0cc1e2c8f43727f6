// The warpgroup MMA: one slab of A times one tile of B, both read from swizzled shared memory.
#pragma once

#include <cute/arch/mma_sm90.hpp>
#include <cute/layout.hpp>

#include "common/ptx.cuh"
#include "gemm/persistent/pipeline.cuh"

namespace fp8gemm::sm90::native {

// Stops the compiler from moving accesses to sums across the start or end of an MMA.
CUTLASS_DEVICE void pin(float& sum) { cute::warpgroup_fence_operand(sum); }

template <class Part, int kCount>
CUTLASS_DEVICE void pin(Part (&sums)[kCount]) {
#pragma unroll
  for (int i = 0; i < kCount; ++i) pin(sums[i]);
}

CUTLASS_DEVICE void clear(float& sum) { sum = 0.0f; }

template <class Part, int kCount>
CUTLASS_DEVICE void clear(Part (&sums)[kCount]) {
#pragma unroll
  for (int i = 0; i < kCount; ++i) clear(sums[i]);
}

// How the MMA finds a tile in each stage: K-major with the 128-byte swizzle, where groups of 8 rows
// lie 1024 bytes apart. Only the low word varies, so stepping through costs 32-bit additions.
template <class T>
class Descriptors {
 public:
  // The shuffle keeps the compiler from deriving the address anew between two MMAs.
  CUTLASS_DEVICE explicit Descriptors(uint8_t const* in_first_stage)
      : start_(__shfl_sync(~0u, ptx::shared_address(in_first_stage) / kUnit & 0x3FFF, 0)) {}

  CUTLASS_DEVICE uint64_t at(int slot, uint32_t offset) const {
    constexpr uint32_t kStageStride = sizeof(Stage<T>) / kUnit;
    constexpr uint32_t kGroupStride = 8 * kBoxBytes / kUnit;
    constexpr uint32_t kSwizzle128 = 1u << 30;
    return uint64_t(kGroupStride | kSwizzle128) << 32 |
           (start_ + slot * kStageStride + offset / kUnit);
  }

 private:
  static constexpr int kUnit = 16;

  uint32_t start_;
};

template <class T>
class Mma {
 public:
  using Fragment = typename T::Fragment;

  CUTLASS_DEVICE Mma(Stage<T> const& first_stage, int warp)
      : a_(first_stage.a + T::slab_row(warp, 0) * kBlockK), b_(first_stage.b) {}

  // Starts fragment = a b^T over one stage, on top of the old value if `accumulate`.
  CUTLASS_DEVICE void start(Fragment& fragment, int slot, int slab, bool accumulate) const {
#pragma unroll
    for (int k = 0; k < kBlockK; k += kDepth) {
      issue(a_.at(slot, slab * kSlabRows * kBlockK + k), b_.at(slot, k), fragment,
            accumulate || k != 0, std::make_index_sequence<T::kFragmentSize>());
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

}  // namespace fp8gemm::sm90::native
