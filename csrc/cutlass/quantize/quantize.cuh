// The host side of the quantisers: picks the kernels for a job, and launches them.
#pragma once

#include "common/launch.cuh"
#include "quantize/microscaled.cuh"
#include "quantize/two_passes.cuh"

namespace fp8gemm::quantize {

template <class Element>
Error run_by_rows(Job const& job, Queue queue) {
  constexpr int kWarpColumns = kWarpThreads * kRowVectors * kWidth;
  constexpr int kShortRows = 4;  // Blocks of one warp could not fill an SM.
  int64_t const warps = (job.columns + kWarpColumns - 1) / kWarpColumns;
  if (warps * kWarpThreads > kMostThreads) return "a row this long needs two passes";
  int const rows = warps == 1 ? kShortRows : 1;
  return queue.launch(quantize_rows<Element>, job, (job.rows + rows - 1) / rows,
                      dim3(warps * kWarpThreads, rows));
}

template <class Patch>
Error launch_tiles(void (*kernel)(Job), Job const& job, Queue queue) {
  return launch_tiles<Patch>(kernel, job, job, queue);
}

template <class Element, bool kColumnMajor>
Error run_by_tiles(Job const& job, Queue queue) {
  using Square = Patch<Element, kColumnMajor, kWidth>;
  using Low = Patch<Element, kColumnMajor, kColumnMajor ? kWidth : kWidth / 2>;
  using Flat = Patch<Element, kColumnMajor, kColumnMajor ? kWidth : kWidth / 4>;
  switch (job.granularity) {
    case Granularity::kSegment:
      return launch_tiles<Flat>(quantize_segments<Flat>, job, queue);
    case Granularity::kBlock:
      return launch_tiles<Square>(quantize_blocks<Square>, job, queue);
    case Granularity::kMx:
      return launch_tiles<Square>(quantize_micro<Square, 32>, job, queue);
    case Granularity::kNvfp4:
      return launch_tiles<Square>(quantize_micro<Square, 16>, job, queue);
    default:
      break;
  }
  if (job.scaling.given_scale == nullptr) {
    int64_t const scales = job.granularity == Granularity::kRow ? job.rows : 1;
    int64_t const blocks = (scales + kTileThreads - 1) / kTileThreads;
    FP8GEMM_TRY(queue.launch(clear_magnitudes, job, blocks, kTileThreads));
    FP8GEMM_TRY(launch_tiles<Square>(find_magnitudes<Square>, job, queue));
  }
  return launch_tiles<Low>(apply_scales<Low>, job, queue);
}

template <class Element>
Error run(Job const& job, Queue queue) {
  if (job.granularity <= Granularity::kRow && !job.scaling.given_scale && !job.magnitudes) {
    return run_by_rows<Element>(job, queue);
  }
  return job.row_stride == 1 ? run_by_tiles<Element, true>(job, queue)
                             : run_by_tiles<Element, false>(job, queue);
}

inline Error run_any(Job const& job, Queue queue) {
  if (job.type == DataType::kFloat32) return run<float>(job, queue);
  return job.type == DataType::kFloat16 ? run<__half>(job, queue) : run<__nv_bfloat16>(job, queue);
}

using Quantizer = SimpleStep<Job, run_any>;

}  // namespace fp8gemm::quantize
