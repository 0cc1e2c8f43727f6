// The FP8 quantisers for scales that no block can see whole, and for scales that are given.
#pragma once

#include <cuda/atomic>

#include "quantize/kernels.cuh"

namespace fp8gemm::quantize {

__host__ __device__ inline int64_t magnitude_words(Job const& job) {
  int64_t const strips = (job.rows + kScaleBlock - 1) / kScaleBlock;
  return job.granularity == Granularity::kRow ? job.rows + strips : 1;
}

// A memset would break the chain of dependent launches.
__global__ void clear_magnitudes(__grid_constant__ Job const job) {
  unsigned const index = blockIdx.x * blockDim.x + threadIdx.x;
  join_chain();
  if (index < magnitude_words(job)) job.magnitudes[index] = 0;
}

template <class Patch>
__global__ void __launch_bounds__(kTileThreads) find_magnitude(__grid_constant__ Job const job) {
  Patch patch(job, blockIdx.x);
  join_chain();
  patch.load(job);
  Magnitude const largest = largest_along_x(patch.largest());
  if (threadIdx.x == 0) atomicMax(job.magnitudes, largest);
}

template <class Patch, class ScaleOf>
__device__ __forceinline__ void store_rows(Job const& job, Patch const& patch, ScaleOf scale_of) {
  float scales[Patch::kRows];
#pragma unroll
  for (int i = 0; i < Patch::kRows; ++i) scales[i] = scale_of(min(patch.row + i, job.rows - 1));
#pragma unroll
  for (int i = 0; i < Patch::kRows; ++i) {
    patch.store_row(job, i, 1.0f / scales[i]);
    if (patch.column == 0 && patch.speaks_for_row(job, i)) job.scale[patch.row + i] = scales[i];
  }
}

// It runs backwards, to start with what find_magnitude left in L2.
template <class Patch>
__global__ void __launch_bounds__(kTileThreads) apply_scales(__grid_constant__ Job const job) {
  Patch patch(job, gridDim.x - 1 - blockIdx.x);
  join_chain();
  patch.load(job);
  if (job.granularity == Granularity::kRow) {
    store_rows(job, patch, [&](int row) { return job.given_scale[row]; });
  } else {
    float const scale = job.given_scale ? *job.given_scale : scale_for(job, *job.magnitudes);
    float const inverse = 1.0f / scale;
#pragma unroll
    for (int i = 0; i < Patch::kRows; ++i) patch.store_row(job, i, inverse);
    if (blockIdx.x == 0 && threadIdx.x == 0) *job.scale = scale;
  }
}

// How many tiles the second pass over strips follows behind the first: a whole strip, and as much
// more as stays in L2.
template <class Patch>
__host__ __device__ int strip_lag(Job const& job) {
  constexpr int kResidentTiles = (16 << 20) / (Patch::kBytes * kTileThreads);
  return Patch::tiles_across(job) + kResidentTiles;
}

// Both passes for rowwise scales, strip of rows by strip, so that the second reads from L2. Even
// blocks measure a tile and odd ones store one. A block waits only for blocks that started earlier.
template <class Patch>
__global__ void __launch_bounds__(kTileThreads) quantize_strips(__grid_constant__ Job const job) {
  static_assert(Patch::kTileRows == kScaleBlock);
  bool const measures = blockIdx.x % 2 == 0;
  int const tiles = Patch::tiles_down(job) * Patch::tiles_across(job);
  int const tile = blockIdx.x / 2 - (measures ? 0 : gridDim.x / 2 - tiles);
  join_chain();
  if (tile < 0 || tile >= tiles) return;

  Patch patch(job, tile, false);
  patch.load(job);
  cuda::atomic_ref<unsigned, cuda::thread_scope_device> const measured(
      job.magnitudes[int64_t(job.rows) + patch.row / kScaleBlock]);
  if (measures) {
#pragma unroll
    for (int i = 0; i < Patch::kRows; ++i) {
      Magnitude const largest = patch.largest_in_row(i);
      if (patch.speaks_for_row(job, i)) atomicMax(job.magnitudes + patch.row + i, largest);
    }
    __syncthreads();
    if (threadIdx.x == 0) measured.fetch_add(1, cuda::memory_order_release);
  } else {
    while (threadIdx.x == 0 &&
           measured.load(cuda::memory_order_acquire) != Patch::tiles_across(job)) {
    }
    __syncthreads();
    store_rows(job, patch, [&](int row) { return scale_for(job, __ldcg(job.magnitudes + row)); });
  }
}

}  // namespace fp8gemm::quantize
