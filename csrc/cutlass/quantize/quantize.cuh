// The host side of the quantisers: picks the kernels for a job, and launches them.
#pragma once

#include "common/launch.cuh"
#include "quantize/microscaled.cuh"
#include "quantize/two_passes.cuh"

namespace fp8gemm::quantize {

inline Error launch(void (*kernel)(Job), int64_t blocks, dim3 threads, Job const& job) {
  return launch_simple(kernel, job, blocks, threads, job.stream, job.dependent_launch);
}

template <class Element>
Error run_by_rows(Job const& job) {
  constexpr int kWarpColumns = kWarpThreads * kRowVectors * kWidth;
  constexpr int kShortRows = 4;  // Blocks of one warp could not fill an SM.
  int64_t const warps = (job.columns + kWarpColumns - 1) / kWarpColumns;
  if (warps * kWarpThreads > kMostThreads) return "a row this long needs two passes";
  int const rows = warps == 1 ? kShortRows : 1;
  return launch(quantize_rows<Element>, (job.rows + rows - 1) / rows,
                dim3(warps * kWarpThreads, rows), job);
}

template <class Patch>
Error launch_tiles(void (*kernel)(Job), Job const& job) {
  int64_t const tiles = int64_t(Patch::tiles_down(job)) * Patch::tiles_across(job);
  return launch(kernel, tiles, kTileThreads, job);
}

template <class Element, bool kColumnMajor>
Error run_by_tiles(Job const& job) {
  using Square = Patch<Element, kColumnMajor, kWidth>;
  using Low = Patch<Element, kColumnMajor, kColumnMajor ? kWidth : kWidth / 2>;
  using Flat = Patch<Element, kColumnMajor, kColumnMajor ? kWidth : kWidth / 4>;
  switch (job.granularity) {
    case Granularity::kSegment:
      return launch_tiles<Flat>(quantize_segments<Flat>, job);
    case Granularity::kBlock:
      return launch_tiles<Square>(quantize_blocks<Square>, job);
    case Granularity::kMx:
      return launch_tiles<Square>(quantize_micro<Square, 32>, job);
    case Granularity::kNvfp4:
      return launch_tiles<Square>(quantize_micro<Square, 16>, job);
    default:
      break;
  }
  if (job.given_scale == nullptr) {
    int64_t const scales = job.granularity == Granularity::kRow ? job.rows : 1;
    int64_t const blocks = (scales + kTileThreads - 1) / kTileThreads;
    FP8GEMM_TRY(launch(clear_magnitudes, blocks, kTileThreads, job));
    FP8GEMM_TRY(launch_tiles<Square>(find_magnitudes<Square>, job));
  }
  return launch_tiles<Low>(apply_scales<Low>, job);
}

template <class Element>
Error run(Job const& job) {
  if (job.granularity <= Granularity::kRow && !job.given_scale && !job.magnitudes) {
    return run_by_rows<Element>(job);
  }
  return job.row_stride == 1 ? run_by_tiles<Element, true>(job) : run_by_tiles<Element, false>(job);
}

}  // namespace fp8gemm::quantize

FP8GEMM_ENTRY fp8gemm::Error fp8gemm_quantize(fp8gemm::quantize::Job const* job) {
  using namespace fp8gemm;
  FP8GEMM_TRY(bind_thread(job->device));
  if (job->type == DataType::kFloat32) return quantize::run<float>(*job);
  if (job->type == DataType::kFloat16) return quantize::run<__half>(*job);
  return quantize::run<__nv_bfloat16>(*job);
}
