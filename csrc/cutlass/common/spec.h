// The compile-time half of a configuration. Python writes one struct per kernel:
//
//   ElementA, ElementB, ElementOut   the caller's types
//   kBlockRowsA, kBlockRowsB         rows that share a block scale; 0 for scales without K blocks
//   kMicroBlock                      values that share a microscale: 16, 32, or 0 for none
//   kFastAccum                       whether partial sums may stay in the tensor cores
//   kGrouping                        how batches divide the operands
//   kTransposed                      whether the kernel computes out^T = b a^T
//   kTileM, kTileN, kTileK, kClusterM, kClusterN, kSchedule, kStreamK   in tile coordinates
//   Epilogue                         a chain of epilogue/operations.cuh
//
// A family may ask for further constants, such as its register budgets.
#pragma once

#include <type_traits>
#include <utility>

#include "common/abi.h"
#include "common/warp.cuh"
#include "epilogue/operations.cuh"

namespace fp8gemm {

enum class Schedule {
  kCooperative,  // The warpgroups divide each tile among them.
  kPingpong,     // Two warpgroups take tiles in turn, so one's epilogue hides behind the other.
};

enum class Grouping {
  kNone,    // Every batch is a whole matrix.
  kM,       // Gemm::groups holds where each batch's rows of A and of the output end.
  kN,       // The same for rows of B, which are columns of the output.
  kK,       // The same for K. Each batch has an output of its own.
  kMasked,  // Gemm::groups holds how many of each batch's rows of A count.
};

// Transposition is applied here and nowhere else. Kernels see `a` on the tile's M axis.
template <class Spec>
struct Oriented : Spec {
  using Spec::kTransposed;
  using ElementA =
      std::conditional_t<kTransposed, typename Spec::ElementB, typename Spec::ElementA>;
  using ElementB =
      std::conditional_t<kTransposed, typename Spec::ElementA, typename Spec::ElementB>;
  static constexpr int kBlockRowsA = kTransposed ? Spec::kBlockRowsB : Spec::kBlockRowsA;
  static constexpr int kBlockRowsB = kTransposed ? Spec::kBlockRowsA : Spec::kBlockRowsB;
  static constexpr bool kBlockScaled = kBlockRowsA != 0;
  static constexpr bool kMicroscaled = Spec::kMicroBlock != 0;
  static constexpr bool kTokenScaled = Spec::Epilogue::template kHas<epilogue::ScaleByToken>;

  // Which of the tile's axes has a different length in each group.
  static constexpr bool kRaggedTokens =
      Spec::kGrouping == Grouping::kM || Spec::kGrouping == Grouping::kMasked;
  static constexpr bool kRaggedChannels = Spec::kGrouping == Grouping::kN;
  static constexpr bool kRaggedM = kTransposed ? kRaggedChannels : kRaggedTokens;
  static constexpr bool kRaggedN = kTransposed ? kRaggedTokens : kRaggedChannels;
  static constexpr bool kRaggedK = Spec::kGrouping == Grouping::kK;
  static constexpr bool kGrouped = Spec::kGrouping != Grouping::kNone;

  static Gemm orient(Gemm gemm) {
    if constexpr (kTransposed) {
      std::swap(gemm.a, gemm.b);
      std::swap(gemm.out.row_stride, gemm.out.column_stride);
      std::swap(gemm.addend.row_stride, gemm.addend.column_stride);
      std::swap(gemm.bias.row_stride, gemm.bias.column_stride);
    }
    return gemm;
  }

  // The parts of an oriented Gemm by the caller's axes: tokens are its rows, channels its columns.
  static constexpr Operand const& tokens(Gemm const& gemm) { return kTransposed ? gemm.b : gemm.a; }
  static constexpr Operand const& channels(Gemm const& gemm) {
    return kTransposed ? gemm.a : gemm.b;
  }
  static constexpr int64_t bias_stride(Gemm const& gemm) {
    return kTransposed ? gemm.bias.row_stride : gemm.bias.column_stride;
  }
};

}  // namespace fp8gemm
