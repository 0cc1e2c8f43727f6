// The groups of a grouped product. Ada has no shared memory to spare for a list of them, but a
// block's tiles only move forward, so it walks along the sizes as it goes.
#pragma once

#include "gemm/mma_sync/traits.cuh"
#include "scheduler/groups.cuh"

namespace fp8gemm::mma_sync {

template <class T>
class GroupWalk {
 public:
  CUTLASS_DEVICE GroupWalk(Gemm const& gemm, int band_width)
      : gemm_(gemm),
        band_width_(band_width),
        even_tiles_(T::kRaggedM ? cutlass::ceil_div(int(gemm.b.rows), T::kTileN)
                                : cutlass::ceil_div(int(gemm.a.rows), T::kTileM)) {}

  // Finds the tile with that index among all groups' tiles, or returns false past the last.
  CUTLASS_DEVICE bool find(int index, Tile& tile) {
    while (index >= first_index_ + ragged_tiles_ * even_tiles_) {
      if (group_ + 1 == gemm_.batches) return false;
      first_index_ += ragged_tiles_ * even_tiles_;
      enter(++group_);
      ragged_tiles_ = cutlass::ceil_div(end_ - begin_, T::kRaggedM ? T::kTileM : T::kTileN);
    }
    int const in_group = index - first_index_;
    int const first = in_group / even_tiles_ / band_width_ * band_width_;
    auto const [ragged, even] =
        place_in_band(in_group - first * even_tiles_, first, ragged_tiles_, band_width_);
    if constexpr (T::kRaggedM) {
      tile = Tile::at<T>(gemm_, {group_, ragged, even});
      tile.m += begin_, tile.m_end = end_;
    } else {
      tile = Tile::at<T>(gemm_, {group_, even, ragged});
      tile.n += begin_, tile.n_end = end_;
    }
    return true;
  }

  // For groups along K, whose tiles are those of a batched product.
  CUTLASS_DEVICE void confine_depth(Tile& tile) {
    while (group_ < tile.batch) enter(++group_);
    tile.k = begin_, tile.k_end = end_;
  }

 private:
  // An offset below its predecessor makes an empty group.
  CUTLASS_DEVICE void enter(int group) {
    begin_ = T::kGrouping == Grouping::kMasked ? 0 : end_;
    end_ = max(group_end<T>(gemm_, group), begin_);
  }

  Gemm const& gemm_;
  int band_width_, even_tiles_;
  int group_ = -1, begin_ = 0, end_ = 0;
  int first_index_ = 0, ragged_tiles_ = 0;
};

}  // namespace fp8gemm::mma_sync
