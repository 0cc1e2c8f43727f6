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
  __device__ __forceinline__ void load_whole(Job const& job, int64_t const* sources = nullptr,
                                             unsigned count = 0) {
    static_assert(!kColumnMajor);
    auto const* const first = static_cast<Element const*>(job.x) + column;
    int const rows = rows_inside(job);
    auto const fetch = [&](int i, bool wanted, Element const* place) {
      vectors_[i] = {};
      if (wanted) vectors_[i] = *reinterpret_cast<Vector<Element> const*>(place);
    };
    if (sources == nullptr) {
      auto const* place = first + row * job.row_stride;
#pragma unroll
      for (int i = 0; i < kRows; ++i, place += job.row_stride) fetch(i, i < rows, place);
      return;
    }
    int64_t taken[kRows];
#pragma unroll
    for (int i = 0; i < kRows; ++i) taken[i] = i < rows ? sources[row + i] : -1;
#pragma unroll
    for (int i = 0; i < kRows; ++i) {
      fetch(i, uint64_t(taken[i]) < count, first + unsigned(taken[i]) * job.row_stride);
    }
  }

  // A row, or in a column-major patch a column.
  __device__ __forceinline__ Vector<Element>& operator[](int i) { return vectors_[i]; }

  // For a second pass, whose values the compiler would otherwise keep unpacked from the first.
  __device__ __forceinline__ Patch afresh() const {
    Patch copy = *this;
#pragma unroll
    for (int i = 0; i < sizeof(vectors_) / sizeof(unsigned); ++i) {
      asm volatile("" : "+r"(reinterpret_cast<unsigned*>(copy.vectors_)[i]));
    }
    return copy;
  }

  // How many of this thread's rows the matrix has, if that is under kRows.
  __device__ __forceinline__ int rows_inside(Job const& job) const {
    return column < job.columns ? job.rows - row : 0;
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
  __device__ __forceinline__ void store_rows(Job const& job, Format format, float scale) const {
    float const inverse = 1.0f / scale;
    store_all(job, format, [=](int i) { return __shfl_sync(~0u, inverse, i, kPatchesAcross); });
  }

  // The format is the job's, given apart so that it can be a constant.
  template <class InverseOf>
  __device__ __forceinline__ void store_all(Job const& job, Format format,
                                            InverseOf inverse_of) const {
    uint8_t* place = job.data + row * job.pitch + column;
#pragma unroll
    for (int i = 0; i < kRows; ++i, place += job.pitch) {
      store_if(i < rows_inside(job), place, to_fp8(format, inverse_of(i), values_of(i)));
    }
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
