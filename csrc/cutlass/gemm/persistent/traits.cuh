// Everything that follows at compile time from a kernel's Spec.
#pragma once

#include <cutlass/numeric_types.h>

#include <algorithm>
#include <numeric>

#include "common/spec.h"

namespace fp8gemm::sm90::native {

constexpr int kWarpgroupWarps = 4;
constexpr int kWarpgroupThreads = kWarpgroupWarps * kWarpThreads;
constexpr int kSlabRows = 64;                           // The rows of one MMA instruction.
constexpr int kWarpRows = kSlabRows / kWarpgroupWarps;  // A warp's share of them.
constexpr int kBlockK = kScaleBlock;
constexpr int kBoxBytes = 128;  // The widest row that TMA can swizzle.
constexpr int kMaxStages = 16;

template <class Integer = int64_t>
CUTLASS_HOST_DEVICE constexpr Integer divide_up(std::common_type_t<Integer> count,
                                                std::common_type_t<Integer> size) {
  return (count + size - 1) / size;
}

// Where TMA puts a byte of a box whose rows are that wide.
template <int kRowBytes>
CUTLASS_DEVICE constexpr int swizzled(int offset) {
  return offset ^ (offset >> 3 & (kRowBytes - 16));
}

// How one operand's block scales map onto a tile. Rows are taken in runs that never cross a scale
// block, with one scale per run, so tiles of any width need no test for where a block ends.
template <int kTileRows, int kBlockRows_>
struct ScaleRuns {
  static constexpr int kBlockRows = kBlockRows_;
  static constexpr int kRunRows = std::gcd(kTileRows, kBlockRows);
  static constexpr int kCount = kTileRows / kRunRows;
};

template <class Spec>
struct Traits : Oriented<Spec> {
  using Base = Oriented<Spec>;
  using Base::kBlockScaled, Base::kMicroscaled, Base::kTileM, Base::kTileN, Base::kTileK,
      Base::kTransposed;

  static_assert(
      kTileM % kSlabRows == 0 && kTileN % 8 == 0 && kTileN <= 256 &&
          (kTileK == kBlockK || (kMicroscaled && kTileK == 2 * kBlockK)),
      "A tile is a multiple of 64 by a multiple of 8 up to 256, and a K block or two deep.");

  static constexpr bool kPingpong = Spec::kSchedule == Schedule::kPingpong;
  static constexpr bool kPromoting = !kMicroscaled && (kBlockScaled || !Spec::kFastAccum);
  static constexpr bool kTokenScaled = !kMicroscaled && !kBlockScaled;
  // Where lanes load from a stage for themselves, each says when it has done so.
  static constexpr bool kLanesReadStages = !kTokenScaled;

  // With microscales, A stays packed and B becomes bf16. The decoding parts call them weights and
  // tokens, which they are unless both are large.
  static_assert(!kMicroscaled || (!kPingpong && kTileM <= 128));
  static constexpr bool kWeightsAreA = kTransposed || kMicroscaled;
  static constexpr int kBitsA = cutlass::sizeof_bits<typename Base::ElementA>::value;
  static constexpr int kRowBytesA = kTileK * kBitsA / 8;
  static constexpr int kRowBytesB = kTileK * (kMicroscaled ? 2 : 1);
  static constexpr bool kWideTokens = std::is_same_v<typename Base::ElementB, cutlass::bfloat16_t>;
  static constexpr bool kReordersStages = kWideTokens && kTileN <= 64;
  static constexpr int kReorderingWarps =
      std::min(kTileN / 8 * (kTileK / kBlockK), kWarpgroupWarps);
  static constexpr bool kPreparesTokens = kMicroscaled && !kReordersStages;

  // A team is the warpgroups that compute one tile. Each holds kSlabs slabs of it. Decoding is too
  // slow for one warpgroup, so two that share a single slab take a K block of every stage each.
  static constexpr int kTeams = kPingpong ? 2 : 1;
  static constexpr int kRowWarpgroups = kPingpong ? 1 : kTileM > 192 ? 2 : kTileM / kSlabRows;
  static constexpr int kDepthWarpgroups = kTileM == kSlabRows ? kTileK / kBlockK : 1;
  static constexpr int kRowWarps = kRowWarpgroups * kWarpgroupWarps;
  static constexpr int kTeamWarps = kRowWarps * kDepthWarpgroups;
  static constexpr int kSlabs = kTileM / (kSlabRows * kRowWarpgroups);
  static constexpr int kMathWarps = kTeams * kTeamWarps;
  static constexpr int kMathWarpgroups = kMathWarps / kWarpgroupWarps;
  static constexpr int kLoaderWarpgroups = 1 + kReordersStages;
  static constexpr int kThreads = (kLoaderWarpgroups + kMathWarpgroups) * kWarpgroupThreads;

  // A thread's share of a slab: rows {r, r + 8} of columns {c, c + 1} in every group of 8 columns.
  static constexpr int kColumnGroups = kTileN / 8;
  static constexpr int kFragmentSize = 4 * kColumnGroups;
  using Fragment = float[kFragmentSize];
  using Accumulators = Fragment[kSlabs];

  // Where in the tile a slab starts, and a warp's rows in it. `warp` counts within the team.
  CUTLASS_DEVICE static int slab_row(unsigned warp, int slab) {
    return kDepthWarpgroups > 1 ? 0 : (warp / kWarpgroupWarps * kSlabs + slab) * kSlabRows;
  }
  CUTLASS_DEVICE static int warp_row(unsigned warp, int slab) {
    return slab_row(warp, slab) + warp % kWarpgroupWarps * kWarpRows;
  }

  using RunsA = ScaleRuns<kTileM, Base::kBlockRowsA>;
  using RunsB = ScaleRuns<kTileN, Base::kBlockRowsB>;

  // Registers. The loaders give the math warpgroups all that they can spare.
  static constexpr int kLoaderRegisters = kMathWarpgroups == 3
                                              ? (Base::kGrouped && !kPromoting ? 56 : 32)
                                          : Base::kGrouped && kTileN > 128 ? 56
                                                                           : 40;
  static constexpr int launch_registers(int blocks_per_sm) {
    return std::min(65536 / (blocks_per_sm * kThreads), 255) / 8 * 8;
  }
  static constexpr int math_registers(int blocks_per_sm) {
    int const spare = launch_registers(blocks_per_sm) * (kThreads / kWarpgroupThreads) -
                      kLoaderWarpgroups * kLoaderRegisters;
    return std::min(spare / kMathWarpgroups / 8 * 8, 248);
  }
  static constexpr int registers_needed(int scratch_fragments) {
    int const scales = Base::kBlockRowsB == 1 ? kTileN / 4 : RunsB::kCount;
    int const weights = kMicroscaled ? 32 + 2 * kBitsA : 0;  // Decoded, and still packed.
    return (kSlabs + scratch_fragments) * kFragmentSize + scales + weights + 31;
  }
  // Small tiles leave half the register file free, so that the next kernel can start beside them.
  // ptxas also wants a single MMA to fit in the registers that a thread starts with.
  static constexpr bool kFitsTwice = kMathWarpgroups < 3 &&
                                     registers_needed(kPromoting) <= math_registers(2) &&
                                     kFragmentSize + 32 <= launch_registers(2);
  static constexpr int kBlocksPerSm = kFitsTwice ? 2 : 1;
  static constexpr int kMathRegisters = math_registers(kBlocksPerSm);
  static constexpr bool kTradesRegisters = kMathWarpgroups * kBlocksPerSm > 1;
  // A warpgroup that has the tensor cores to itself keeps them busy with a second scratch fragment.
  static constexpr bool kTwoScratches =
      kPromoting && kSlabs == 1 && kRowWarpgroups == 1 && registers_needed(2) <= kMathRegisters;
};

}  // namespace fp8gemm::sm90::native
