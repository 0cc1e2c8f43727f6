// The parts that a policy takes where it has nothing of its own to do. traits.cuh lists them all.
#pragma once

#include "common/launch.cuh"
#include "gemm/persistent/pipeline.cuh"

namespace fp8gemm::persistent {

template <class T>
struct IdleWarp {
  CUTLASS_DEVICE static void run(Params const&, Shared<T>, TileWalk<T>) {}
};

template <class T>
struct NoWeightScales {
  CUTLASS_DEVICE NoWeightScales(Gemm const&, Tile const&) {}

  // Returns the number of bytes that the barrier has to expect.
  CUTLASS_DEVICE int copy(int block, Shared<T>, int slot, uint64_t* barrier) const { return 0; }
  CUTLASS_DEVICE void prefetch(int begin, int end) const {}
};

// TMA brings them from the caller's tensor, as the mainloop reads them.
template <class T>
struct PlainTokens {
  // Threads that rework each stage after it has landed. They are the second loader warpgroup's.
  static constexpr int kHelpers = 0;
  CUTLASS_DEVICE static void help(Params const&, Shared<T>, unsigned warp) {}

  // On the host: what a row holds, and a kernel that replaces the tokens by a copy in a workspace.
  static constexpr bool kGathers = false;  // Whether it serves token_rows and up_tokens.
  static int64_t row_bytes(Gemm const& gemm) { return gemm.k * T::kRowBytesB / T::kTileK; }
  static int64_t use_workspace(Gemm&, void const* workspace) { return 0; }
  static Error prepare(Gemm const&, void* workspace, Queue) { return nullptr; }
};

}  // namespace fp8gemm::persistent
