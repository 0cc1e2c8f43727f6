// A matrix and its transpose, each with 1 x 128 scales, from one read. Training multiplies every
// activation and gradient both ways.
#pragma once

#include "common/launch.cuh"
#include "quantize/kernels.cuh"

namespace fp8gemm::quantize {

// The arguments, under the rules of common/abi.h.
struct BothWaysJob {
  Job job;
  Job transposed;  // Its input is not read.
  float* sums;     // If not null, each tile's sums of columns: a row for every 128 of x's.
};

// A tile's columns. Each lies in the patches of sixteen threads, two to a warp.
class Columns {
 public:
  template <class Square>
  __device__ __forceinline__ void run(BothWaysJob const& both, Square const& patch) {
    int const first_row = patch.row - own_band() * kWidth;
    int const first_column = patch.column - own_strip() * kWidth;
    measure(patch);
    __syncthreads();
    if (threadIdx.x < kScaleBlock) find_scale(both, first_row / kScaleBlock, first_column);
    __syncthreads();
#pragma unroll
    for (int j = 0; j < kWidth; ++j) {
      int const column = own_strip() * kWidth + j;
      staged(column, own_band()) = to_fp8(__NV_E4M3, inverses_[column], values_of(patch, j));
    }
    __syncthreads();
    store_staged(both.transposed, first_column, first_row);
  }

 private:
  static constexpr int kWarps = kTileThreads / kWarpThreads;

  __device__ __forceinline__ static int own_band() { return threadIdx.x / kPatchesAcross; }
  __device__ __forceinline__ static int own_strip() { return threadIdx.x % kPatchesAcross; }

  template <class Square>
  __device__ __forceinline__ static auto values_of(Square const& patch, int j) {
    return [&patch, j](int i) { return patch.values_of(i)(j); };
  }

  // Swizzled, so that neither the strips nor the bands of a warp share a bank.
  __device__ __forceinline__ uint2& staged(int column, int band) {
    return staged_[column][band ^ column / kWidth];
  }

  template <class Square>
  __device__ __forceinline__ void measure(Square const& patch) {
#pragma unroll
    for (int j = 0; j < kWidth; ++j) {
      Magnitude largest = largest_of(values_of(patch, j));
      float sum = 0.0f;
#pragma unroll
      for (int i = 0; i < kWidth; ++i) sum += values_of(patch, j)(i);
      largest = max(largest, __shfl_xor_sync(~0u, largest, kPatchesAcross));
      sum += __shfl_xor_sync(~0u, sum, kPatchesAcross);
      if (own_band() % 2 == 0) {
        largest_[own_band() / 2][own_strip() * kWidth + j] = largest;
        sums_[own_band() / 2][own_strip() * kWidth + j] = sum;
      }
    }
  }

  __device__ __forceinline__ void find_scale(BothWaysJob const& both, int tile_row,
                                             int first_column) {
    Magnitude largest = 0;
    float sum = 0.0f;
#pragma unroll
    for (int warp = 0; warp < kWarps; ++warp) {
      largest = max(largest, largest_[warp][threadIdx.x]);
      sum += sums_[warp][threadIdx.x];
    }
    Job const& job = both.transposed;
    float const scale = scale_for(job, largest);
    inverses_[threadIdx.x] = 1.0f / scale;
    int const column = first_column + threadIdx.x;
    if (column >= job.rows) return;
    job.scaling.scale[tile_row * job.scaling.scale_pitch + column] = scale;
    if (both.sums != nullptr) both.sums[int64_t(tile_row) * job.rows + column] = sum;
  }

  // Half a warp writes a row of the transpose.
  __device__ __forceinline__ void store_staged(Job const& job, int first_row, int first_column) {
    int const column = first_column + own_strip() * kWidth;
#pragma unroll
    for (int i = own_band(); i < kScaleBlock; i += kPatchesAcross) {
      if (first_row + i >= job.rows || column >= job.columns) return;
      *reinterpret_cast<uint2*>(job.data + (first_row + i) * job.pitch + column) =
          staged(i, own_strip());
    }
  }

  uint2 staged_[kScaleBlock][kPatchesAcross];
  Magnitude largest_[kWarps][kScaleBlock];
  float sums_[kWarps][kScaleBlock];
  float inverses_[kScaleBlock];
};

template <class Element>
__global__ void __launch_bounds__(kTileThreads)
    quantize_both_ways(__grid_constant__ BothWaysJob const both) {
  __shared__ Columns columns;
  Patch<Element, false, kWidth> patch(both.job, blockIdx.x);
  join_chain();
  patch.load(both.job);
  store_segments(both.job, patch);
  columns.run(both, patch);
}

inline Error launch_both_ways(BothWaysJob const& both, Queue queue) {
  using Square = Patch<float, false, kWidth>;
  auto* kernel = quantize_both_ways<float>;
  if (both.job.type == DataType::kFloat16) kernel = quantize_both_ways<__half>;
  if (both.job.type == DataType::kBFloat16) kernel = quantize_both_ways<__nv_bfloat16>;
  int64_t const tiles = int64_t(Square::tiles_down(both.job)) * Square::tiles_across(both.job);
  return queue.launch(kernel, both, tiles, kTileThreads);
}

using BothWaysStep = SimpleStep<BothWaysJob, launch_both_ways>;

}  // namespace fp8gemm::quantize
