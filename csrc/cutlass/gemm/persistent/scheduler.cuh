// The scheduler: which tiles a block computes, and in what order. Every role walks its own copy.
#pragma once

#include "gemm/persistent/groups.cuh"

namespace fp8gemm::persistent {

template <class T>
class Scheduler {
 public:
  CUTLASS_DEVICE Scheduler(Params const& params, Group const* groups)
      : params_(params), groups_(groups), index_(params.grid.splits.div(blockIdx.z)) {
    int const k_blocks = divide_up<unsigned>(params.gemm.k, T::kTileK),
              split = Seat::mine(params.grid).split;
    k_begin_ = params.grid.splits.div(k_blocks * split);
    k_end_ = params.grid.splits.div(k_blocks * (split + 1));
  }

  CUTLASS_DEVICE bool has_next() const {
    return index_ <
           (kRaggedTiles ? groups_[params_.gemm.batches].first_index : params_.order.size());
  }

  CUTLASS_DEVICE bool next(Tile& tile) {
    if (!has_next()) return false;
    Grid const& grid = params_.grid;
    Seat const seat = Seat::mine(grid);
    TileOrder::Place const cluster = kRaggedTiles ? place_in_group() : params_.order[index_];
    index_ += grid.clusters;

    tile.batch = cluster.batch;
    tile.m = (cluster.m * grid.cluster_m + seat.m) * T::kResultsM;
    tile.n = (cluster.n * grid.cluster_n + seat.n) * T::kTileN;
    tile.m_end = params_.gemm.a.rows;
    tile.n_end = params_.gemm.b.rows;
    tile.k_begin = k_begin_;
    tile.k_end = k_end_;
    if constexpr (T::kGrouped) confine_to_group(tile);
    return true;
  }

  // Passes the next tile and returns its number of K blocks. That is all that the mainloop needs,
  // which spares the math warps the arithmetic of next().
  CUTLASS_DEVICE int next_depth() {
    if constexpr (T::kRaggedK) {
      Tile tile;
      next(tile);
      return tile.k_end - tile.k_begin;
    }
    index_ += params_.grid.clusters;
    return k_end_ - k_begin_;
  }

 private:
  static constexpr bool kRaggedTiles = T::kRaggedM || T::kRaggedN;

  CUTLASS_DEVICE TileOrder::Place place_in_group() {
    if (index_ >= groups_[group_ + 1].first_index) {
      for (int last = params_.gemm.batches - 1; group_ < last;) {
        int const middle = (group_ + last + 1) / 2;
        groups_[middle].first_index <= index_ ? group_ = middle : last = middle - 1;
      }
    }
    GroupShape const& shape = params_.groups;
    int in_band;
    int const first_index = groups_[group_].first_index;
    int const first = shape.band.divmod(in_band, index_ - first_index) * shape.band_width;
    int const clusters = shape.even_clusters.div(groups_[group_ + 1].first_index - first_index);
    auto const [ragged, even] = place_in_band(in_band, first, clusters, shape.band_width);
    return T::kRaggedM ? TileOrder::Place{group_, ragged, even}
                       : TileOrder::Place{group_, even, ragged};
  }

  CUTLASS_DEVICE void confine_to_group(Tile& tile) const {
    int const begin = T::kGrouping == Grouping::kMasked ? 0 : groups_[tile.batch].begin;
    int const end = groups_[tile.batch + 1].begin;
    if constexpr (T::kRaggedM) {
      tile.m += begin, tile.m_end = end;
    } else if constexpr (T::kRaggedN) {
      tile.n += begin, tile.n_end = end;
    } else {
      confine_along_k(tile, begin, end);
    }
  }

  // The tensor maps' batch axis steps along the row, so a coordinate there moves the row's origin
  // to the start of the group. The last K block ends with the group, and TMA fills in zeros for
  // what the first has before the origin. Groups with block scales start on a block as they are.
  CUTLASS_DEVICE void confine_along_k(Tile& tile, int begin, int end) const {
    // An empty group still takes one block, all zeros, since its output has to be written.
    int const blocks = max(divide_up<int>(end - begin, kBlockK), 1);
    tile.k_begin = min(begin / kBlockK, k_end_ - 1);
    tile.k_end = tile.k_begin + blocks;
    bool const in_place = T::kBlockScaled && begin != end;
    tile.k_origin = in_place || begin == end ? 0 : begin / kGroupStepK;
    tile.k_shift = in_place ? 0 : end - begin - tile.k_end * kBlockK;
  }

  Params const& params_;
  Group const* groups_;
  int index_;
  int k_begin_, k_end_;
  int group_ = 0;
};

// A loader's position among the block's tiles. It starts before the first one.
template <class T>
struct TileWalk {
  Scheduler<T> scheduler;
  Tile tile;
  bool on_tile;

  CUTLASS_DEVICE void advance() { on_tile = scheduler.next(tile); }
};

}  // namespace fp8gemm::persistent
