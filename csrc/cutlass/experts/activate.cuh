// The activation and requantisation, where the first product's epilogue does not do them.
#pragma once

#include "common/dependent_launch.cuh"
#include "common/launch.cuh"
#include "epilogue/activation.cuh"
#include "experts/strip.cuh"

namespace fp8gemm::experts {

constexpr int kActivateThreads = 128;

template <bool kQuantized, bool kGated>
__global__ void __launch_bounds__(kActivateThreads, 8)
    activate(__grid_constant__ Activate const job) {
  int const width = job.both.columns / (kGated ? 2 : 1), across = strips_across(width);
  unsigned const index = blockIdx.x * kActivateThreads + threadIdx.x;
  int const row = index / across, column = index % across * kStripWidth;
  release_following_kernel();
  wait_for_preceding_kernel();

  // The loads do not wait for the count, since any row of the buffer may be read.
  Strip<__nv_bfloat16> gate, up;
  int const count = row < job.both.rows ? width - column : 0;
  gate.load(job.both, row, column, count);
  if (kGated) up.load(job.both, row, width + column, count);
  bool const counts = count > 0 && (job.end == nullptr || row < *job.end);
  float values[kStripWidth];
  epilogue::with_activation(job.activation, [&](auto kind) {
#pragma unroll
    for (int i = 0; i < kStripWidth; ++i) {
      values[i] = kind.of_gate(gate[i]) * (kGated ? kind.of_up(up[i]) : 1.0f);
    }
  });
  Packed<kQuantized> const packed(job.out, values);
  if (counts) packed.store(job.out, row, column);
}

inline Error launch_activate(Activate const& job, Queue queue) {
  int const width = job.both.columns / (job.is_gated ? 2 : 1);
  int64_t const strips = int64_t(job.both.rows) * strips_across(width);
  if (strips > INT_MAX) return "there are too many rows";
  bool const quantizes = job.out.scaling.scale != nullptr;
  auto* const kernel = job.is_gated ? (quantizes ? activate<true, true> : activate<false, true>)
                                    : (quantizes ? activate<true, false> : activate<false, false>);
  return queue.launch(kernel, job, (strips + kActivateThreads - 1) / kActivateThreads,
                      kActivateThreads);
}

using ActivateStep = SimpleStep<Activate, launch_activate>;

}  // namespace fp8gemm::experts
