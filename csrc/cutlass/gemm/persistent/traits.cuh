// Everything that follows at compile time from a kernel's Spec and its policy.
//
// The Spec also says how the block divides its warpgroups and registers, which
// fp8gemm/_core/kernels/persistent.py works out:
//
//   kRowWarpgroups, kDepthWarpgroups   how many share a tile along M, and along K
//   kLoaderWarpgroups, kLoaderRegisters, kMathRegisters, kBlocksPerSm
//   kScratchFragments                  that the FP8 mainloops promote from
//   kGathersInLoader                   whether the policy's Gather<T> serves Gemm::token_rows
//
// A policy has all that depends on the format of the operands:
//
//   kRowBytesA, kRowBytesB   of one row in a stage
//   kWeightsAreA             which operand streams from device memory
//   kScaleArrivals           threads that fill a stage besides those of the operands
//   kLanesReadScales, kLanesReadOperands   what math threads load from a stage for themselves
//   kShortfall               by which the mainloop's sums are too small
//   StageScales              a stage's scales in shared memory
//   Mainloop<T>              sums a tile's stages
//   ScaleLoader<T>           the job of the fourth loader warp
//   ChannelScales<T>         what the epilogue multiplies each channel by
//   WeightScales<T>          what the weights' loader copies with them
//   Tokens<T>                how the other operand gets into the form that the mainloop reads
#pragma once

#include <cutlass/numeric_types.h>

#include <algorithm>
#include <numeric>

#include "common/spec.h"

namespace fp8gemm::persistent {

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

// A K block of FP6. TMA does not swizzle rows of that width, which spread over the banks anyway.
constexpr int kFp6BoxBytes = kBlockK * 6 / 8;

// A stage's rows are divided into boxes of this many bytes.
CUTLASS_HOST_DEVICE constexpr int box_width(int row_bytes) {
  return row_bytes % kFp6BoxBytes == 0 ? kFp6BoxBytes : std::min(row_bytes, +kBoxBytes);
}

// Where TMA puts a byte of a box whose rows are that wide.
template <int kRowBytes>
CUTLASS_DEVICE constexpr int swizzled(int offset) {
  return kRowBytes == kFp6BoxBytes ? offset : offset ^ (offset >> 3 & (kRowBytes - 16));
}

// What policies build on.
template <class Spec>
struct Geometry : Oriented<Spec> {
  using Spec::kDepthWarpgroups, Spec::kRowWarpgroups, Spec::kTileM, Spec::kTileN;
  static_assert(kTileM % kSlabRows == 0 && kTileN % 8 == 0 && kTileN <= 256,
                "A tile is a multiple of 64 by a multiple of 8 up to 256.");

  // A team is the warpgroups that compute one tile. Each holds kSlabs slabs of it.
  static constexpr bool kPingpong = Spec::kSchedule == Schedule::kPingpong;
  static constexpr int kTeams = kPingpong ? 2 : 1;
  static constexpr int kRowWarps = kRowWarpgroups * kWarpgroupWarps;
  static constexpr int kTeamWarps = kRowWarps * kDepthWarpgroups;
  static constexpr int kSlabs = kTileM / (kSlabRows * kRowWarpgroups);
  static constexpr int kMathWarpgroups = kTeams * kTeamWarps / kWarpgroupWarps;
  static constexpr int kThreads = (Spec::kLoaderWarpgroups + kMathWarpgroups) * kWarpgroupThreads;
  static constexpr bool kTradesRegisters = kMathWarpgroups * Spec::kBlocksPerSm > 1;

  static constexpr bool kAddsMatrix = Spec::Epilogue::template kHas<epilogue::AddMatrix>;

  // A gate multiplies the tokens by two sets of weights, so that both of a value's factors end up
  // in one thread. Along N, each set has a whole tile. Along M they share one, half and half, and a
  // thread's two rows are the same channel of either: only weights in registers can be dealt so.
  static constexpr bool kGated = Spec::Epilogue::template kHas<epilogue::ApplyGate>;
  static constexpr int kWeightSets = kGated ? 2 : 1;
  static constexpr int kSetsA = Spec::kTransposed ? kWeightSets : 1, kSetsB = kWeightSets / kSetsA;
  static constexpr int kResultsM = kTileM / kSetsA, kWarpResults = kWarpRows / kSetsA;
  static_assert(!kGated || kSlabs == 1);
  static_assert(kSetsA == 1 || (Spec::kMicroBlock != 0 && kResultsM == kSlabRows));

  // Whether a warpgroup whose rows all lie past their group's end sits the tile out.
  static constexpr bool kSkipsPadding =
      Geometry::kRaggedM && Geometry::kBlockRowsB > 1 && kRowWarpgroups > 1;

  // A thread's share of a slab: rows {r, r + 8} of columns {c, c + 1} in every group of 8 columns.
  // It has a fragment for each slab, or for each set of weights along N.
  static constexpr int kColumnGroups = kTileN / 8;
  static constexpr int kFragmentSize = 4 * kColumnGroups;
  static constexpr int kFragments = kSlabs * kSetsB;
  using Fragment = float[kFragmentSize];
  using Accumulators = Fragment[kFragments];

  CUTLASS_DEVICE static constexpr int slab_of(int fragment) { return kGated ? 0 : fragment; }
  CUTLASS_DEVICE static constexpr int set_of(int fragment, int element = 0) {
    return kSetsA > 1 ? element / 2 % 2 : kGated ? fragment : 0;
  }

  // Where in the tile a slab starts, and a warp's results in it. `warp` counts within the team.
  CUTLASS_DEVICE static int slab_row(unsigned warp, int slab) {
    return kDepthWarpgroups > 1 ? 0 : (warp / kWarpgroupWarps * kSlabs + slab) * kSlabRows;
  }
  CUTLASS_DEVICE static int warp_row(unsigned warp, int slab) {
    return slab_row(warp, slab) / kSetsA + warp % kWarpgroupWarps * kWarpResults;
  }

  // A set of weights, and its bias.
  static constexpr Operand const& weights(Gemm const& gemm, int set) {
    return set == 0 ? Geometry::channels(gemm) : gemm.gate.up;
  }
  static constexpr View const& bias(Gemm const& gemm, int set) {
    return set == 0 ? gemm.bias : gemm.gate.up_bias;
  }
};

template <class Spec, template <class> class Policy>
struct Traits : Geometry<Spec>, Policy<Geometry<Spec>> {};

}  // namespace fp8gemm::persistent
