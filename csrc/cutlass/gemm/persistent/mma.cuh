// What every mainloop needs to issue warpgroup MMAs.
#pragma once

#include <cute/arch/mma_sm90.hpp>
#include <cute/layout.hpp>

#include "gemm/persistent/pipeline.cuh"

namespace fp8gemm::persistent {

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

}  // namespace fp8gemm::persistent
