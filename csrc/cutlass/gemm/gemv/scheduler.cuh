// The scheduler: deals the rows of the weights out evenly among the SMs.
#pragma once

#include <cutlass/fast_math.h>

#include <algorithm>

#include "common/abi.h"
#include "formats/microscales.h"

namespace fp8gemm::gemv {

struct Tile {
  int first_place, places;
  int first_token;
  int all_rows;

  // Rows are counted in the order of their scales, so that a tile's scales lie together. Indices
  // past the tile's end repeat its last row.
  CUTLASS_DEVICE int row(int index) const {
    unsigned const place = first_place + min(index, places - 1);
    bool const in_whole_atom = (place | (kAtomRows - 1)) < all_rows;
    unsigned const in_atom = place % kAtomRows;
    return in_whole_atom ? place - in_atom + in_atom / 4 + in_atom % 4 * 32 : place;
  }
};

template <class T>
class Scheduler {
 public:
  Scheduler() = default;

  // Whole waves of tiles, none of which is taller than T::kTileM.
  Scheduler(Gemm const& gemm, int64_t sm_count)
      : token_tiles_(cutlass::ceil_div(gemm.b.rows, T::kTileN)), rows_(gemm.a.rows) {
    int64_t const per_wave = std::max<int64_t>(sm_count / token_tiles_, 1);
    int64_t const waves = cutlass::ceil_div(gemm.a.rows, T::kTileM * per_wave);
    row_tiles_ = std::min(waves * per_wave, gemm.a.rows);
    rows_each_ = rows_ / row_tiles_;
    taller_tiles_ = rows_ % row_tiles_;
  }

  CUTLASS_HOST_DEVICE int size() const { return row_tiles_ * token_tiles_; }

  CUTLASS_DEVICE Tile operator[](int tile) const {
    int token_tile;
    int const index = token_tiles_.divmod(token_tile, tile);
    return {index * rows_each_ + min(index, taller_tiles_), rows_each_ + (index < taller_tiles_),
            token_tile * T::kTileN, rows_};
  }

 private:
  cutlass::FastDivmod token_tiles_;
  int rows_, row_tiles_, rows_each_, taller_tiles_;
};

}  // namespace fp8gemm::gemv
