// The loader: every thread copies its share of a stage with cp.async.
#pragma once

#include "common/ptx.cuh"
#include "gemm/mma_sync/traits.cuh"

namespace fp8gemm::mma_sync {

// Rows of 128 bytes whose 16-byte units are swizzled, so that ldmatrix meets no bank twice.
template <int kRows>
using StageLayout = decltype(cute::tile_to_shape(
    cute::composition(cute::Swizzle<3, 4, 3>{},
                      cute::Layout<cute::Shape<cute::_8, cute::Int<kBlockK>>,
                                   cute::Stride<cute::Int<kBlockK>, cute::_1>>{}),
    cute::Shape<cute::Int<kRows>, cute::Int<kBlockK>>{}));

// One operand's rows of a tile, and their block scales.
template <class T, int kRows, int kBlockRows>
class OperandLoader {
 public:
  CUTLASS_DEVICE OperandLoader(Operand const& operand, Tile const& tile, int first_row, int end_row)
      : operand_(operand),
        batch_(tile.batch),
        first_row_(first_row),
        rows_(end_row - first_row),
        k_end_(tile.k_end) {}

  template <class Element, int kScales>
  CUTLASS_DEVICE void load(Element* tile, float (&scales)[kScales], int first_k) const {
    constexpr int kThreadsPerRow = kBlockK / kVectorBytes,
                  kRowsAtOnce = T::kThreads / kThreadsPerRow;
    int const column = threadIdx.x % kThreadsPerRow * kVectorBytes, k = first_k + column;
    auto const* const data = static_cast<Element const*>(operand_.data);
#pragma unroll
    for (int step = 0; step < kRows; step += kRowsAtOnce) {
      int const row = step + threadIdx.x / kThreadsPerRow;
      int const valid = row < rows_ ? min(max(k_end_ - k, 0), kVectorBytes) : 0;
      int64_t const offset =
          batch_ * operand_.batch_stride + (first_row_ + row) * operand_.pitch + k;
      ptx::copy_vector_async(ptx::shared_address(tile + StageLayout<kRows>{}(row, column)),
                             data + (valid ? offset : 0), valid);
    }
    if constexpr (kBlockRows != 0) {
      View const& view = operand_.block_scale;
      int const row = threadIdx.x;
      int64_t const offset = batch_ * view.batch_stride +
                             (first_row_ + row) / kBlockRows * view.row_stride +
                             first_k / kBlockK * view.column_stride;
      if (row >= min(kScales, rows_)) return;
      if (view.data == nullptr) {  // The epilogue scales these by channel.
        scales[row] = 1.0f;
      } else {
        ptx::copy_word_async(ptx::shared_address(scales + row),
                             static_cast<float const*>(view.data) + offset);
      }
    }
  }

 private:
  Operand const& operand_;
  int batch_, first_row_, rows_, k_end_;
};

}  // namespace fp8gemm::mma_sync
