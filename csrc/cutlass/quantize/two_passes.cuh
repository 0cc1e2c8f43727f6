// The FP8 quantisers for scales that no block can see whole, and for scales that are given.
#pragma once

#include "quantize/kernels.cuh"

namespace fp8gemm::quantize {

// A memset would break the chain of dependent launches.
__global__ void clear_magnitudes(__grid_constant__ Job const job) {
  int const index = blockIdx.x * blockDim.x + threadIdx.x;
  join_chain();
  if (index < (job.granularity == Granularity::kRow ? job.rows : 1)) job.magnitudes[index] = 0;
}

template <class Patch>
__global__ void __launch_bounds__(kTileThreads) find_magnitudes(__grid_constant__ Job const job) {
  Patch patch(job, blockIdx.x);
  join_chain();
  patch.load(job);
  if (job.granularity == Granularity::kRow) {
    Magnitude const largest = patch.largest_in_own_row();
    if (patch.reports(job)) atomicMax(job.magnitudes + patch.own_row(), largest);
  } else {
    Magnitude const largest = largest_along_x(patch.largest());
    if (threadIdx.x == 0) atomicMax(job.magnitudes, largest);
  }
}

// It runs backwards, to start with what the first pass left in L2.
template <class Patch>
__global__ void __launch_bounds__(kTileThreads) apply_scales(__grid_constant__ Job const job) {
  Patch patch(job, gridDim.x - 1 - blockIdx.x);
  join_chain();
  patch.load(job);
  bool const by_row = job.granularity == Granularity::kRow;
  int const index = by_row ? min(patch.own_row(), job.rows - 1) : 0;
  float const scale = job.scaling.given_scale ? job.scaling.given_scale[index]
                                              : scale_for(job, job.magnitudes[index]);
  patch.store_rows(job, job.format, scale);
  if (patch.column < kScaleBlock && patch.reports(job) && index == patch.own_row()) {
    job.scaling.scale[index] = scale;
  }
}

}  // namespace fp8gemm::quantize
