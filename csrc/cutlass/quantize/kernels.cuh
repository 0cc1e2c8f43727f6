// The FP8 quantisers that read their input once, and keep it in registers until it is stored.
#pragma once

#include "common/dependent_launch.cuh"
#include "common/launch.cuh"
#include "quantize/patch.cuh"

namespace fp8gemm::quantize {

constexpr int kRowVectors = 4;  // Per thread.
constexpr int kMostThreads = 1024;

// The product that follows can fetch its weights during a quantiser. Released any earlier, its
// blocks would find the SMs unevenly taken by the product before, and pair up on some.
__device__ __forceinline__ void join_chain() {
  wait_for_preceding_kernel();
  release_following_kernel();
}

// One pass for rowwise scales: the threads along x hold a row between them.
template <class Element>
__global__ void __launch_bounds__(kMostThreads) quantize_rows(__grid_constant__ Job const job) {
  int const row = blockIdx.x * blockDim.y + threadIdx.y;
  auto const* const first = static_cast<Element const*>(job.x) + row * job.row_stride;
  auto column_of = [](int i) -> int { return (i * blockDim.x + threadIdx.x) * kWidth; };
  join_chain();
  if (row >= job.rows) return;

  Vector<Element> vectors[kRowVectors];
  auto values_of = [&](int i) { return [&, i](int j) { return vectors[i][j]; }; };
  load(vectors, first + column_of(0) * job.column_stride, job.column_stride,
       blockDim.x * kWidth * job.column_stride, [&](int i) { return job.columns - column_of(i); });
  Magnitude largest = 0;
#pragma unroll
  for (int i = 0; i < kRowVectors; ++i) largest = max(largest, vectors[i].largest());
  float const scale = scale_for(job, largest_along_x(largest)), inverse = 1.0f / scale;
#pragma unroll
  for (int i = 0; i < kRowVectors; ++i) store(job, row, column_of(i), inverse, values_of(i));
  if (threadIdx.x == 0) job.scaling.scale[row] = scale;
}

template <class Patch, class Arguments>
Error launch_tiles(void (*kernel)(Arguments), Arguments const& arguments, Job const& job,
                   Queue queue, size_t shared_bytes = 0) {
  int64_t const tiles = int64_t(Patch::tiles_down(job)) * Patch::tiles_across(job);
  return queue.launch(kernel, arguments, tiles, kTileThreads, shared_bytes);
}

template <class Patch>
__device__ __forceinline__ void store_segments(Job const& job, Format format, Patch const& patch) {
  float const scale = scale_for(job, patch.largest_in_own_row());
  patch.store_rows(job, format, scale);
  if (patch.reports(job)) {
    job.scaling.scale[patch.column / kScaleBlock * job.scaling.scale_pitch + patch.own_row()] =
        scale;
  }
}

template <class Patch>
__global__ void __launch_bounds__(kTileThreads) quantize_segments(__grid_constant__ Job const job) {
  Patch patch(job, blockIdx.x);
  join_chain();
  patch.load(job);
  store_segments(job, job.format, patch);
}

// The scale of a whole tile. A kernel may call this once.
template <class Patch>
__device__ __forceinline__ float block_scale(Job const& job, Patch const& patch) {
  static_assert(Patch::kTileRows == kScaleBlock);
  return scale_for(job, largest_along_x(patch.largest()));
}

// `row` and `column` are any in the block.
__device__ __forceinline__ void store_block_scale(Job const& job, int row, int column,
                                                  float scale) {
  int const across = (job.columns + kScaleBlock - 1) / kScaleBlock;
  if (threadIdx.x == 0)
    job.scaling.scale[row / kScaleBlock * across + column / kScaleBlock] = scale;
}

template <class Patch>
__device__ __forceinline__ void store_block(Job const& job, Format format, Patch const& patch,
                                            float scale) {
  float const inverse = 1.0f / scale;
  patch.store_all(job, format, [=](int) { return inverse; });
  store_block_scale(job, patch.row, patch.column, scale);
}

template <class Patch>
__global__ void __launch_bounds__(kTileThreads) quantize_blocks(__grid_constant__ Job const job) {
  Patch patch(job, blockIdx.x);
  join_chain();
  patch.load(job);
  store_block(job, job.format, patch, block_scale(job, patch));
}

}  // namespace fp8gemm::quantize
