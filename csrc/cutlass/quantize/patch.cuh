// A thread's part of a tile 128 values wide. The input may run along either axis, and since a patch
// lies in registers, transposing it is free.
#pragma once

#include "common/spec.h"
#include "quantize/vector.cuh"

namespace fp8gemm::quantize {

constexpr int kPatchesAcross = kScaleBlock / kWidth;
constexpr int kTileThreads = kPatchesAcross * kPatchesAcross;

template <class Element, bool kColumnMajor, int kRows_>
class Patch {
 public:
  static constexpr int kRows = kRows_;
  static constexpr int kBytes = kRows * sizeof(Vector<Element>);
  static constexpr int kTileRows = kRows * kPatchesAcross;
  static_assert(!kColumnMajor || kRows == kWidth, "A column-major patch is a vector high.");

  __host__ __device__ static int tiles_down(Job const& job) {
    return (job.rows + kTileRows - 1) / kTileRows;
  }
  __host__ __device__ static int tiles_across(Job const& job) {
    return (job.columns + kScaleBlock - 1) / kScaleBlock;
  }

  int row, column;

  // Tiles are numbered along the input's contiguous axis, unless `down_first` says otherwise.
  __device__ __forceinline__ Patch(Job const& job, unsigned tile, bool down_first = kColumnMajor) {
    unsigned const length = down_first ? tiles_down(job) : tiles_across(job);
    int const major = tile / length, minor = tile % length;
    row = (down_first ? minor : major) * kTileRows + threadIdx.x / kPatchesAcross * kRows;
    column = (down_first ? major : minor) * kScaleBlock + threadIdx.x % kPatchesAcross * kWidth;
  }

  __device__ __forceinline__ void load(Job const& job) {
    auto const* const first =
        static_cast<Element const*>(job.x) + row * job.row_stride + column * job.column_stride;
    int const rows = job.rows - row, columns = job.columns - column;
    if constexpr (kColumnMajor) {
      quantize::load(vectors_, first, 1, job.column_stride,
                     [=](int i) { return i < columns ? rows : 0; });
    } else {
      quantize::load(vectors_, first, job.column_stride, job.row_stride,
                     [=](int i) { return i < rows ? columns : 0; });
    }
  }

  // Over this thread's values.
  __device__ __forceinline__ Magnitude largest() const {
    Magnitude found = 0;
#pragma unroll
    for (int i = 0; i < kRows; ++i) found = max(found, largest_of(values_of(i)));
    return found;
  }

  // Over the kColumns values of a row that this thread's lie among.
  template <int kColumns = kScaleBlock>
  __device__ __forceinline__ Magnitude largest_in_row(int i) const {
    Magnitude found = largest_of(values_of(i));
#pragma unroll
    for (int distance = 1; distance < kColumns / kWidth; distance *= 2) {
      found = max(found, __shfl_xor_sync(~0u, found, distance));
    }
    return found;
  }

  // Whether this is the one thread across the tile that reports on a row.
  __device__ __forceinline__ bool speaks_for_row(Job const& job, int i) const {
    return threadIdx.x % kPatchesAcross == 0 && row + i < job.rows;
  }

  __device__ __forceinline__ void store_row(Job const& job, int i, float inverse) const {
    store(job, row + i, column, inverse, values_of(i));
  }

  __device__ __forceinline__ auto values_of(int i) const {
    return [this, i](int j) { return kColumnMajor ? vectors_[j % kRows][i] : vectors_[i][j]; };
  }

 private:
  Vector<Element> vectors_[kRows];
};

}  // namespace fp8gemm::quantize
