// The scheduler. Whole tiles go round the blocks. With stream-K, the tiles that would not fill a
// last wave are laid end to end along K, and each block takes an equal stretch of them.
#pragma once

#include "gemm/mma_sync/groups.cuh"

namespace fp8gemm::mma_sync {

struct Work {
  TileOrder order;
  int band_width;  // For groups.
  int k_blocks;
  int whole_tiles;  // The first ones of the order.
  int stretch;      // In K blocks, and at most a tile long. Zero without stream-K.

  // Where a streamed tile starts, and the blocks that share it.
  CUTLASS_DEVICE int64_t start_of(int index) const {
    return int64_t(index - whole_tiles) * k_blocks;
  }
  CUTLASS_DEVICE int first_sharer(int index) const { return start_of(index) / stretch; }
  CUTLASS_DEVICE int last_sharer(int index) const { return (start_of(index + 1) - 1) / stretch; }
};

template <class T>
class Scheduler {
 public:
  CUTLASS_DEVICE Scheduler(Gemm const& gemm, Work const& work)
      : gemm_(gemm),
        work_(work),
        groups_(gemm, work.band_width),
        index_(blockIdx.x),
        position_(int64_t(blockIdx.x) * work.stretch),
        end_(min(position_ + work.stretch, work.start_of(work.order.size()))) {}

  // `shared_index` is the tile's index in the order if other blocks hold parts of it, or else -1.
  CUTLASS_DEVICE bool next(Tile& tile, int& shared_index) {
    shared_index = -1;
    if (index_ < work_.whole_tiles) {
      int const index = index_;
      index_ += gridDim.x;
      if constexpr (T::kRaggedM || T::kRaggedN) return groups_.find(index, tile);
      tile = Tile::at<T>(gemm_, work_.order[index]);
      if constexpr (T::kRaggedK) groups_.confine_depth(tile);
      return true;
    }
    if (T::kGrouped || position_ >= end_) return false;
    int const index = work_.whole_tiles + position_ / work_.k_blocks;
    int const first = position_ - work_.start_of(index);
    int const last = min(end_ - work_.start_of(index), int64_t(work_.k_blocks));
    position_ += last - first;
    tile = Tile::at<T>(gemm_, work_.order[index]);
    tile.k = first * kBlockK, tile.k_end = min(last * kBlockK, tile.k_end);
    if (last - first != work_.k_blocks) shared_index = index;
    return true;
  }

 private:
  Gemm const& gemm_;
  Work const& work_;
  GroupWalk<T> groups_;
  int index_;
  int64_t position_, end_;
};

}  // namespace fp8gemm::mma_sync
