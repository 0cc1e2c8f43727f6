// The loader of operands: TMA from global memory into the ring of stages.
#pragma once

#include <cute/arch/copy_sm90_tma.hpp>

#include "common/dependent_launch.cuh"
#include "gemm/persistent/policy.cuh"

namespace fp8gemm::persistent {

// Streams one operand into the stages; one thread of a warp does the loading. A single thread that
// issued the loads of both operands would take longer per stage than small tiles do.
template <class T, bool kIsA>
class OperandLoader {
 public:
  // The blocks of a cluster row share a tile of A, and those of a column one of B. Each loads a
  // slice of it for all.
  CUTLASS_DEVICE OperandLoader(Params const& params, Shared<T> shared, TileWalk<T> walk)
      : params_(params),
        feed_(kIsA ? params.a : params.b),
        maps_(kIsA ? params.maps_a : params.maps_b),
        shared_(shared),
        walk_(walk),
        seat_(Seat::mine(params.grid)),
        slice_row_((kIsA ? seat_.n : seat_.m) * feed_.slice_rows) {}

  CUTLASS_DEVICE void run() {
    if (!cute::elect_one_sync()) return;
    if (!kHasMulticast || feed_.sharers == 1) {
      stream<false>(0);
    } else {
      Seat const first = kIsA ? Seat{seat_.m, 0, seat_.split} : Seat{0, seat_.n, seat_.split};
      stream<true>(feed_.sharers << first.rank(params_.grid));
    }
  }

 private:
  static constexpr bool kHasMulticast = __CUDA_ARCH__ < 1200;
  static constexpr bool kIsWeights = kIsA == T::kWeightsAreA;
  // One of the two lets the next kernel start. That of gathered tokens does not run.
  static constexpr bool kReleases = kIsWeights == T::kGathersInLoader;
  static constexpr int kSets = kIsA ? T::kSetsA : T::kSetsB;
  static constexpr int kSetRows = kIsA ? T::kResultsM : T::kTileN;
  static constexpr int kRowBytes = kIsA ? T::kRowBytesA : T::kRowBytesB;
  static constexpr int kBoxWidth = box_width(kRowBytes);
  static constexpr bool kIsRagged =
      (kIsA ? T::kRaggedM : T::kRaggedN) && T::kGrouping != Grouping::kMasked;

  using Scales =
      std::conditional_t<kIsWeights, typename T::template WeightScales<T>, NoWeightScales<T>>;

  // The twin of one of the feed's two maps, for a gate's second weights.
  CUTLASS_DEVICE CUtensorMap const* in_set(CUtensorMap const* map, int set) const {
    OperandMaps const& up = static_cast<GatedParams const&>(params_).maps_up;
    return set == 0 ? map : map == &maps_.whole ? &up.whole : &up.edge;
  }

  // This block's slice of a tile.
  struct Slice {
    CUtensorMap const* map;  // Null if the slice lies outside the operand.
    int row, batch;
    int tile_bytes;  // What the slices of all sharers add up to.
  };

  // TMA takes several times as long to fill a row outside the operand with zeros as to load one,
  // so those rows are left out. What they hold instead only affects results that are never stored.
  CUTLASS_DEVICE Slice slice_of(Tile const& tile) const {
    Operand const& operand = kIsA ? params_.gemm.a : params_.gemm.b;
    int const first_row = kIsA ? tile.m : tile.n;
    int const rows_left = kIsRagged ? feed_.tile_rows : int(operand.rows) - first_row;
    int const mine = rows_left - slice_row_;
    return {mine >= feed_.slice_rows ? &maps_.whole
            : mine > 0               ? &maps_.edge
                                     : nullptr,
            first_row + slice_row_, T::kRaggedK ? tile.k_origin : batch_coordinate(operand, tile),
            min(max(rows_left, 0), feed_.tile_rows) * kRowBytes * kSets};
  }

  template <bool kMulticast>
  CUTLASS_DEVICE void stream(uint16_t receivers) {
    Control<T>& control = shared_.control();
    constexpr Scope kScope = kMulticast ? Scope::kCluster : Scope::kBlock;
    int const stages = params_.shared.stages;
    int until_release = params_.release;
    if (kIsWeights && walk_.on_tile) prefetch(walk_.tile);

    Cursor cursor;
    for (; walk_.on_tile; walk_.advance()) {
      Tile const& tile = walk_.tile;
      auto const [map, row, batch, tile_bytes] = slice_of(tile);
      wait_for_preceding_kernel();  // As late as can be, so that the first load follows at once.
      int const shift = T::kRaggedK ? tile.k_shift : 0;
#pragma unroll 1
      for (int block = tile.k_begin; block != tile.k_end; ++block) {
        Stage<T>& stage = shared_.stage(cursor.slot);
        uint8_t* const target = (kIsA ? stage.a : stage.b) + slice_row_ * kBoxWidth;
        Barrier& full = !kIsA && Control<T>::kHelpers != 0 ? control.tokens_landed[cursor.slot]
                                                           : control.stage_full[cursor.slot];
        auto* const barrier = full.word();
        control.stage_empty[cursor.slot].template wait<kScope>(cursor.phase ^ 1);
        if constexpr (T::kSkipsPadding && !kIsA) {
          // The blocks of a split wait for each other's sums, so all of their warps take part.
          control.rows_in_use[cursor.slot] =
              params_.grid.splits > 1 ? INT_MAX : tile.m_end - tile.m;
        }
#pragma unroll
        for (int box = 0; map != nullptr && box < kSets * kRowBytes / kBoxWidth; ++box) {
          int const set = box % kSets;
          uint8_t* const start = target + box * kBoxWidth * kSetRows;
          int const column = block * kRowBytes + shift + box / kSets * kBoxWidth;
          if constexpr (kMulticast) {
            cute::SM90_TMA_LOAD_MULTICAST_3D::copy(in_set(map, set), barrier, receivers,
                                                   feed_.policy, start, column, row, batch);
          } else {
            cute::SM90_TMA_LOAD_3D::copy(in_set(map, set), barrier, feed_.policy, start, column,
                                         row, batch);
          }
        }
        full.arrive_and_expect(
            tile_bytes + Scales(params_.gemm, tile).copy(block, shared_, cursor.slot, barrier));
        cursor.advance(stages);
        if (kReleases && --until_release == 0) release_following_kernel();
      }
    }
    if (kReleases) release_following_kernel();

    // Other blocks free this block's stages, so it has to outlive their last reads.
#pragma unroll 1
    for (int i = 0; kMulticast && i < stages; ++i, cursor.advance(stages)) {
      control.stage_empty[cursor.slot].template wait<kScope>(cursor.phase ^ 1);
    }
  }

  // Pulls the first weights into L2. That reads no values, so it may happen while the preceding
  // kernel is still running, and keeps memory busy across the gap between the two.
  CUTLASS_DEVICE void prefetch(Tile const& tile) const {
    Slice const slice = slice_of(tile);
    if (slice.map == nullptr) return;
    int const begin = tile.k_begin, end = min(tile.k_end, begin + params_.prefetch);
    Scales(params_.gemm, tile).prefetch(begin, end);
#pragma unroll 1
    for (int byte = begin * kRowBytes; byte < end * kRowBytes; byte += kBoxWidth) {
#pragma unroll
      for (int set = 0; set < kSets; ++set) {
        cute::SM90_TMA_LOAD_3D::PREFETCH::copy(in_set(slice.map, set), byte, slice.row,
                                               slice.batch);
      }
    }
  }

  Params const& params_;
  Feed const& feed_;
  OperandMaps const& maps_;
  Shared<T> shared_;
  TileWalk<T> walk_;
  Seat seat_;
  int slice_row_;
};

}  // namespace fp8gemm::persistent
