// The MMA of the dequantizing mainloop: weights from registers, times tokens in shared memory. Both
// classes multiply a few steps of 32 bytes along K at a time, and leave the same layout of sums.
#pragma once

#include <cute/arch/copy_sm75.hpp>
#include <cute/arch/mma_sm80.hpp>

#include "gemm/persistent/dequantizing/token_order.cuh"
#include "gemm/persistent/mma.cuh"

namespace fp8gemm::persistent {

constexpr int kBf16Steps = kBlockK / 16;

// A thread's weights for one step: two registers of each of its two rows.
using DecodedStep = uint32_t[4];

// Where the bf16 values of a step come from.
CUTLASS_DEVICE constexpr int pair_of(int step) { return step % kWordPairs; }
CUTLASS_DEVICE constexpr int first_word_of(int step) { return step % kBf16Steps / kWordPairs * 2; }
CUTLASS_DEVICE constexpr int first_chunk_of(int step) {
  return step / kBf16Steps * kBlockChunks + pair_of(step) * kRunWords + first_word_of(step);
}

template <class T, class Element>
class WarpgroupMma {
 public:
  using Fragment = typename T::Fragment;

  // `tokens` is where this warpgroup's first K block lies in the first stage.
  CUTLASS_DEVICE explicit WarpgroupMma(uint8_t const* tokens) : tokens_(tokens) {}

  template <int kSteps>
  CUTLASS_DEVICE void start(Fragment& sum, DecodedStep (&weights)[kSteps], int slot,
                            int step) const {
#pragma unroll
    for (int i = 0; i < 4 * kSteps; ++i) cute::warpgroup_fence_operand(weights[i / 4][i % 4]);
    cute::warpgroup_arrive();
#pragma unroll
    for (int i = 0; i < kSteps; ++i) {
      int const chunk = sizeof(Element) == 2 ? first_chunk_of(step + i) : 2 * (step + i);
      issue(weights[i], tokens_.at(slot, token_chunk_offset<T>(0, chunk)), sum,
            std::make_index_sequence<T::kFragmentSize>());
    }
    cute::warpgroup_commit_batch();
  }

  template <int kInFlight>
  CUTLASS_DEVICE static void wait() {
    cute::warpgroup_wait<kInFlight>();
  }

 private:
  using Shape =
      cute::Shape<cute::Int<kSlabRows>, cute::Int<T::kTileN>, cute::Int<32 / sizeof(Element)>>;
  using Instruction = decltype(cute::SM90::GMMA::rs_op_selector<Element, Element, float, Shape>());
  static_assert(std::extent_v<typename Instruction::CRegisters> == T::kFragmentSize,
                "One instruction must span the tile's width.");

  template <size_t... kIndices>
  CUTLASS_DEVICE static void issue(uint32_t const (&a)[4], uint64_t b, Fragment& sum,
                                   std::index_sequence<kIndices...>) {
    Instruction::fma(a[0], a[1], a[2], a[3], b, sum[kIndices]...);
  }

  Descriptors<T> tokens_;
};

// Blackwell has no warpgroup MMA. This one has finished by the time that it returns.
template <class T>
class WarpBf16Mma {
 public:
  using Fragment = typename T::Fragment;

  CUTLASS_DEVICE explicit WarpBf16Mma(uint8_t const* tokens) : tokens_(tokens) {}

  template <int kSteps>
  CUTLASS_DEVICE void start(Fragment& sum, DecodedStep (&weights)[kSteps], int slot,
                            int step) const {
    static_assert(kSteps % 2 == 0, "One load brings four matrices, which make two steps.");
    int const matrix = lane_index() / 8;
#pragma unroll
    for (int j = 0; j < kSteps; j += 2) {
      int const chunk = first_chunk_of(step + j) + matrix / 2 * kRunWords + matrix % 2;
      uint8_t const* const line =
          tokens_ + slot * sizeof(Stage<T>) + token_chunk_offset<T>(lane_index() % 8, chunk);
#pragma unroll
      for (int group = 0; group < T::kColumnGroups; ++group) {
        uint32_t b[4];
        cute::SM75_U32x4_LDSM_N::copy(
            *reinterpret_cast<cute::uint128_t const*>(line + group * 8 * kBoxBytes), b[0], b[1],
            b[2], b[3]);
        multiply(sum + 4 * group, weights[j], b);
        multiply(sum + 4 * group, weights[j + 1], b + 2);
      }
    }
  }

  template <int kInFlight>
  CUTLASS_DEVICE static void wait() {}

 private:
  CUTLASS_DEVICE static void multiply(float* c, uint32_t const* a, uint32_t const* b) {
    cute::SM80_16x8x16_F32BF16BF16F32_TN::fma(c[0], c[1], c[2], c[3], a[0], a[1], a[2], a[3], b[0],
                                              b[1], c[0], c[1], c[2], c[3]);
  }

  uint8_t const* tokens_;
};

}  // namespace fp8gemm::persistent
