// The warpgroup MMA: one slab of A times one tile of B, both read from swizzled shared memory.
#pragma once

#include <cute/arch/mma_sm90.hpp>
#include <cute/layout.hpp>

#include "sm90/native/pipeline.cuh"
#include "sm90/native/ptx.cuh"

namespace fp8gemm::sm90::native {

template <class T>
class Mma {
 public:
  using Fragment = typename T::Fragment;

  CUTLASS_DEVICE Mma(Stage<T> const& first_stage, int warp)
      : a_(start_of(first_stage.a + T::slab_row(warp, 0) * kBlockK)), b_(start_of(first_stage.b)) {}

  // Starts fragment = a b^T over one stage, on top of the old value if `accumulate`.
  CUTLASS_DEVICE void start(Fragment& fragment, int slot, int slab, bool accumulate) const {
    uint32_t const stage = slot * (sizeof(Stage<T>) / kUnit);
#pragma unroll
    for (int k = 0; k < kBlockK; k += kDepth) {
      issue(descriptor(a_ + stage + (slab * kSlabRows * kBlockK + k) / kUnit),
            descriptor(b_ + stage + k / kUnit), fragment, accumulate || k != 0,
            std::make_index_sequence<T::kFragmentSize>());
    }
  }

  // Stops the compiler from moving accesses to a fragment across the start or end of an MMA.
  CUTLASS_DEVICE static void pin(Fragment& fragment) {
#pragma unroll
    for (int i = 0; i < T::kFragmentSize; ++i) cute::warpgroup_fence_operand(fragment[i]);
  }

 private:
  static constexpr int kDepth = 32;
  static constexpr int kUnit = 16;  // Descriptors count in 16 bytes.
  using Shape = cute::Shape<cute::Int<kSlabRows>, cute::Int<T::kTileN>, cute::Int<kDepth>>;
  using Instruction =
      decltype(cute::SM90::GMMA::ss_op_selector<typename T::ElementA, typename T::ElementB, float,
                                                Shape>());
  static_assert(std::extent_v<typename Instruction::CRegisters> == T::kFragmentSize,
                "One instruction must span the tile's width.");

  // K-major with the 128-byte swizzle: groups of 8 rows lie 1024 bytes apart. Only the low word
  // varies, so stepping through a stage costs 32-bit additions.
  CUTLASS_DEVICE static uint64_t descriptor(uint32_t start) {
    constexpr uint32_t kGroupStride = 8 * kBlockK / kUnit;
    constexpr uint32_t kSwizzle128 = 1u << 30;
    return uint64_t(kGroupStride | kSwizzle128) << 32 | start;
  }

  // The shuffle keeps the compiler from deriving the address anew between two MMAs.
  CUTLASS_DEVICE static uint32_t start_of(uint8_t const* tile) {
    return __shfl_sync(~0u, ptx::shared_address(tile) / kUnit & 0x3FFF, 0);
  }

  template <size_t... kIndices>
  CUTLASS_DEVICE static void issue(uint64_t a, uint64_t b, Fragment& fragment, bool accumulate,
                                   std::index_sequence<kIndices...>) {
    Instruction::fma(
        a, b, fragment[kIndices]...,
        accumulate ? cute::SM90::GMMA::ScaleOut::One : cute::SM90::GMMA::ScaleOut::Zero);
  }

  uint32_t a_, b_;
};

}  // namespace fp8gemm::sm90::native
