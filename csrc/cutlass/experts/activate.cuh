// The gate and requantisation, where the first product's epilogue does not do them.
#pragma once

#include "common/dependent_launch.cuh"
#include "common/launch.cuh"
#include "epilogue/activation.cuh"
#include "experts/strip.cuh"

namespace fp8gemm::experts {

constexpr int kActivateThreads = 128;

template <bool kQuantized>
__global__ void __launch_bounds__(kActivateThreads, 8)
    activate(__grid_constant__ Activate const job) {
  int const width = job.both.columns / 2, across = strips_across(width);
  unsigned const index = blockIdx.x * kActivateThreads + threadIdx.x;
  int const row = index / across, column = index % across * kStripWidth;
  release_following_kernel();
  wait_for_preceding_kernel();

  // The loads do not wait for the count, since any row of the buffer may be read.
  Strip<__nv_bfloat16> gate, up;
  int const count = row < job.both.rows ? width - column : 0;
  gate.load(job.both, row, column, count);
  up.load(job.both, row, width + column, count);
  bool const counts = count > 0 && (job.end == nullptr || row < *job.end);
  float values[kStripWidth];
  epilogue::with_gate(job.activation, [&](auto gated) {
#pragma unroll
    for (int i = 0; i < kStripWidth; ++i) values[i] = gated(gate[i], up[i]);
  });
  Packed<kQuantized> const packed(job.out, values);
  if (counts) packed.store(job.out, row, column);
}

inline Error launch_activate(Activate const& job, Queue queue) {
  int64_t const strips = int64_t(job.both.rows) * strips_across(job.both.columns / 2);
  if (strips > INT_MAX) return "there are too many rows";
  return queue.launch(job.out.scaling.scale != nullptr ? activate<true> : activate<false>, job,
                      (strips + kActivateThreads - 1) / kActivateThreads, kActivateThreads);
}

using ActivateStep = SimpleStep<Activate, launch_activate>;

}  // namespace fp8gemm::experts
