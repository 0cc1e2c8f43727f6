// A thread's part of a tile 128 values wide. The input may run along either axis, and since a patch
// lies in registers, transposing it is free.
#pragma once

#include "quantize/vector.cuh"

namespace fp8gemm::quantize {

constexpr int kPatchesAcross = kScaleBlock / kWidth;
constexpr int kTileThreads = kPatchesAcross * kPatchesAcross;

template <class Element, bool kColumnMajor, int kRows_>
class Patch {
 public:
  static constexpr int kRows = kRows_;
  static constexpr int kTileRows = kRows * kPatchesAcross;
  static_assert(!kColumnMajor || kRows == kWidth, "A column-major patch is a vector high.");

  __host__ __device__ static int tiles_down(Job const& job) {
    return (job.rows + kTileRows - 1) / kTileRows;
  }
  __host__ __device__ static int tiles_across(Job const& job) {
    return (job.columns + kScaleBlock - 1) / kScaleBlock;
  }

  int row, column;

  // Tiles are numbered along the input's contiguous axis.
  __device__ __forceinline__ Patch(Job const& job, unsigned tile) {
    unsigned const length = kColumnMajor ? tiles_down(job) : tiles_across(job);
    int const major = tile / length, minor = tile % length;
    row = (kColumnMajor ? minor : major) * kTileRows + threadIdx.x / kPatchesAcross * kRows;
    column = (kColumnMajor ? major : minor) * kScaleBlock + threadIdx.x % kPatchesAcross * kWidth;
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

  // For an input of whole, aligned vectors, which takes fewer registers. With `sources`, row r is
  // the input's row sources[r]. It is zeros if that is none of the first `count`.
  __device__ __forceinline__ void load_whole(Job const& job, int count,
                                             int64_t const* sources = nullptr) {
    static_assert(!kColumnMajor);
    int places[kRows];
#pragma unroll
    for (int i = 0; i < kRows; ++i) {
      int64_t place = row + i < job.rows && column < job.columns ? row + i : -1;
      if (sources != nullptr && place >= 0) place = sources[place];
      places[i] = place >= 0 && place < count ? place : -1;
    }
#pragma unroll
    for (int i = 0; i < kRows; ++i) {
      auto const* const first = static_cast<Element const*>(job.x) + places[i] * job.row_stride;
      vectors_[i] = {};
      if (places[i] >= 0) vectors_[i] = *reinterpret_cast<Vector<Element> const*>(first + column);
    }
  }

  // Columns j and j + 1 of row i.
  __device__ __forceinline__ void set_pair(int i, int j, float first, float second) {
    static_assert(!kColumnMajor && std::is_same_v<Element, __nv_bfloat16>);
    reinterpret_cast<__nv_bfloat162*>(vectors_[i].words)[j / 2] =
        __floats2bfloat162_rn(first, second);
  }

  // Over this thread's values.
  __device__ __forceinline__ Magnitude largest() const {
    Magnitude found = 0;
#pragma unroll
    for (int i = 0; i < kRows; ++i) found = max(found, largest_of_row(i));
    return found;
  }

  // Value j has the magnitude of the largest in this thread's column j.
  __device__ __forceinline__ Vector<Element> largest_by_column() const {
    static_assert(!kColumnMajor);
    Vector<Element> found = vectors_[0];
#pragma unroll
    for (int i = 1; i < kRows; ++i) found.keep_larger(vectors_[i]);
    return found;
  }

  // Over the kColumns values of a row that this thread's lie among.
  template <int kColumns>
  __device__ __forceinline__ Magnitude largest_in_row(int i) const {
    Magnitude found = largest_of_row(i);
#pragma unroll
    for (int distance = 1; distance < kColumns / kWidth; distance *= 2) {
      found = max(found, __shfl_xor_sync(~0u, found, distance));
    }
    return found;
  }

  // The largest in own_row(), over the tile's whole width. Each exchange halves the rows
  // that a thread keeps, so this takes far fewer than finding every row's would.
  __device__ __forceinline__ Magnitude largest_in_own_row() const {
    Magnitude found[kRows];
#pragma unroll
    for (int i = 0; i < kRows; ++i) found[i] = largest_of_row(i);
#pragma unroll
    for (int distance = 1; distance < kPatchesAcross; distance *= 2) {
      bool const odd = distance < kRows && threadIdx.x & distance;
#pragma unroll
      for (int i = 0; i < kRows; i += 2 * distance) {
        Magnitude const even_row = found[i], odd_row = found[(i + distance) % kRows];
        found[i] =
            max(odd ? odd_row : even_row, __shfl_xor_sync(~0u, odd ? even_row : odd_row, distance));
      }
    }
    return found[0];
  }

  __device__ __forceinline__ int own_row() const { return row + threadIdx.x % kRows; }

  // Whether this is the one thread across the tile that reports on its own row.
  __device__ __forceinline__ bool reports(Job const& job) const {
    return threadIdx.x % kPatchesAcross < kRows && own_row() < job.rows;
  }

  // `scale` is that of this thread's own row.
  __device__ __forceinline__ void store_rows(Job const& job, float scale) const {
    float const inverse = 1.0f / scale;
#pragma unroll
    for (int i = 0; i < kRows; ++i) store_row(job, i, __shfl_sync(~0u, inverse, i, kPatchesAcross));
  }

  __device__ __forceinline__ void store_row(Job const& job, int i, float inverse) const {
    store(job, row + i, column, inverse, values_of(i));
  }

  __device__ __forceinline__ auto values_of(int i) const {
    return [this, i](int j) { return kColumnMajor ? vectors_[j % kRows][i] : vectors_[i][j]; };
  }

 private:
  __device__ __forceinline__ Magnitude largest_of_row(int i) const {
    return kColumnMajor ? largest_of(values_of(i)) : vectors_[i].largest();
  }

  Vector<Element> vectors_[kRows];
};

}  // namespace fp8gemm::quantize
