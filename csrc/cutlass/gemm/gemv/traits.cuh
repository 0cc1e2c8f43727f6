// Everything that follows at compile time from a kernel's Spec.
#pragma once

#include <algorithm>
#include <numeric>

#include "common/spec.h"
#include "formats/decoder.cuh"
#include "formats/microscales.h"

namespace fp8gemm::gemv {

constexpr int kWarps = 8;
constexpr int kThreads = kWarps * kWarpThreads;
constexpr int kMmaRows = 16, kMmaTokens = 8;
constexpr int kStepK = kRuns * kRunValues;  // What a warp multiplies at a time.
constexpr int kStepWords = kRuns * kRunWords;
constexpr int kVectorBytes = sizeof(uint4);  // What a lane copies at a time.

template <class Spec>
struct Traits : Oriented<Spec> {
  using Base = Oriented<Spec>;
  using Base::kMicroBlock, Base::kTileM, Base::kTileN;
  using WeightDecoder = Decoder<typename Base::ElementA, kMicroBlock>;
  using TokenDecoder = Decoder<typename Base::ElementB, kMicroBlock>;
  static_assert(WeightDecoder::kWordBytes < kWordValues && TokenDecoder::kWordBytes == kVectorBytes,
                "The weights are FP4 or FP6 and lie along M, and the tokens are bf16.");

  static constexpr int kRunBytes = kRunWords * WeightDecoder::kWordBytes;
  static constexpr int kRowVectors = kRuns * kRunBytes / kVectorBytes;  // Of weights, in a step.
  using Run = cutlass::AlignedArray<uint32_t, kRunBytes / 4, std::gcd(kRunBytes, kVectorBytes)>;

  static constexpr int kRowGroups = kTileM / kMmaRows;
  static constexpr int kTokenGroups = kTileN / kMmaTokens;
  static constexpr int kStepAtoms = atoms_across(kStepK, kMicroBlock);

  // A thread's share of each MMA: rows {r, r + 8} of tokens {t, t + 1}.
  using Accumulators = float[kRowGroups][kTokenGroups][4];

  // One step's inputs.
  struct alignas(128) Stage {
    Run weights[2 * kRowGroups][kWarpThreads];  // Row after row, which is a run for each lane.
    uint4 tokens[kTileN][kStepWords];
    uint32_t scales[kRowGroups][kStepAtoms][kMmaRows];

    // Lanes read these without bank conflicts. The words stay within their 128 bytes, or cp.async
    // would ask L2 for each of them separately.
    CUTLASS_DEVICE static int place_of(unsigned word, unsigned token) {
      return word ^ (token % 2 | word / 8 * 2);
    }
  };

  // A block leaves half of its SM to the next kernel.
  static constexpr int kHalfSm = 113 << 10;
  static constexpr int kStages = std::min<int>(kHalfSm / (kWarps * sizeof(Stage)), 4);
  static_assert(kStages >= 2);

  // Once a warp has finished its steps, its sums take the place of its stages.
  union WarpMemory {
    Stage stages[kStages];
    float sums[kTileN][kTileM + 4];
  };
};

}  // namespace fp8gemm::gemv
