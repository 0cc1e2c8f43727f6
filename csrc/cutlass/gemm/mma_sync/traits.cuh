// Everything that follows at compile time from an Ada kernel's Spec.
#pragma once

#include <algorithm>
#include <cute/tensor.hpp>

#include "common/spec.h"
#include "gemm/mma_sync/mma.cuh"
#include "scheduler/tile_order.cuh"

namespace fp8gemm::mma_sync {

constexpr int kBlockK = kScaleBlock;
constexpr int kVectorBytes = 16;
constexpr int kSharedBytes = 99 * 1024;

// A piece of work: where it starts on each axis, and where its matrix or its share of K ends.
struct Tile {
  int batch;
  int m, n, k;
  int m_end, n_end, k_end;

  template <class T>
  CUTLASS_DEVICE static Tile at(Gemm const& gemm, TileOrder::Place place) {
    return {place.batch,      place.m * T::kTileM, place.n * T::kTileN, 0,
            int(gemm.a.rows), int(gemm.b.rows),    int(gemm.k)};
  }
};

template <class Spec>
struct Traits : Oriented<Spec> {
  using Base = Oriented<Spec>;
  using Base::kBlockScaled, Base::kTileM, Base::kTileN;
  static_assert(!Base::kTransposed && Base::kTileK == kBlockK && kScaleBlock % kTileM == 0 &&
                    kScaleBlock % kTileN == 0,
                "An Ada tile lies within one scale block, and is not transposed.");

  static constexpr bool kPromoting = kBlockScaled || !Spec::kFastAccum;
  static constexpr bool kGated = Spec::Epilogue::template kHas<epilogue::ApplyGate>;
  static constexpr int kWarpsM = kTileM >= 64 ? 2 : 1, kWarpsN = 4;
  static constexpr int kThreads = kWarpThreads * kWarpsM * kWarpsN;

  using TileShape = cute::Shape<cute::Int<kTileM>, cute::Int<kTileN>>;
  // A warp takes 16 columns at a time, which is what one ldmatrix brings.
  using Mma = decltype(cute::make_tiled_mma(
      MmaInstruction<typename Base::ElementA, typename Base::ElementB>{},
      cute::Layout<cute::Shape<cute::Int<kWarpsM>, cute::Int<kWarpsN>, cute::_1>>{},
      cute::Tile<cute::Int<16 * kWarpsM>, cute::Int<16 * kWarpsN>, cute::_32>{}));
  using Sums = decltype(cute::partition_fragment_C(Mma{}, TileShape{}));

  // The row and column of each of this thread's sums.
  CUTLASS_DEVICE static auto places() {
    return Mma{}.get_slice(threadIdx.x).partition_C(cute::make_identity_tensor(TileShape{}));
  }

  static constexpr int kScalesA = Base::kBlockRowsA == 1 ? kTileM : 1;
  static constexpr int kScalesB = Base::kBlockRowsB == 1 ? kTileN : 1;

  struct alignas(128) Stage {
    typename Base::ElementA a[kTileM * kBlockK];
    typename Base::ElementB b[kTileN * kBlockK];
    float scales_a[kScalesA], scales_b[kScalesB];
  };
  static constexpr int kStages = std::min<int>(kSharedBytes / sizeof(Stage), 8);
  static_assert(kStages >= 2, "The tile needs more shared memory than Ada has.");

  // The padding puts the rows of a warp's stores in different banks.
  static constexpr int kStagingPitch = kTileN + kVectorBytes / sizeof(typename Base::ElementOut);
  struct Staging {
    typename Base::ElementOut values[kTileM * kStagingPitch];
    float largest[kTileM][kWarpsN];  // For an epilogue that quantises.
  };
  union Shared {
    Stage stages[kStages];
    Staging staging;
  };
};

}  // namespace fp8gemm::mma_sync
