// The order in which clusters visit the output. The host prepares every division.
#pragma once

#include <cutlass/fast_math.h>

#include <algorithm>

#include "common/abi.h"

namespace fp8gemm {

// Numbers a batch of matrices of clusters band by band, so that the clusters of one wave share
// operands in L2. The last band is narrower rather than padded, and odd bands run backwards.
class TileOrder {
 public:
  struct Place {
    int batch, m, n;
  };

  TileOrder() = default;

  TileOrder(int batches, int clusters_m, int clusters_n, int band, Raster raster)
      : size_(batches * clusters_m * clusters_n), along_n_(raster == Raster::kAlongN) {
    int const across = along_n_ ? clusters_m : clusters_n;
    int const width = std::min(band, across);
    length_ = along_n_ ? clusters_n : clusters_m;
    full_bands_ = across / width;
    matrix_ = across * length_;
    band_ = width * length_;
    width_ = width;
    last_width_ = std::max(across % width, 1);
  }

  CUTLASS_HOST_DEVICE int size() const { return size_; }

  CUTLASS_DEVICE Place operator[](int index) const {
    int in_matrix, in_band, in_step;
    int const batch = matrix_.divmod(in_matrix, index);
    int const band = band_.divmod(in_band, in_matrix);
    cutlass::FastDivmod const width = band < full_bands_ ? width_ : last_width_;
    int const step = width.divmod(in_step, in_band);
    int const across = band * width_.divisor + in_step;
    int const along = band % 2 ? length_ - 1 - step : step;
    return along_n_ ? Place{batch, across, along} : Place{batch, along, across};
  }

 private:
  int size_, length_, full_bands_;
  bool along_n_;
  cutlass::FastDivmod matrix_, band_, width_, last_width_;
};

}  // namespace fp8gemm
