// The weighted sum of each token's rows. Every token gathers its own, so the order is fixed.
#pragma once

#include "common/dependent_launch.cuh"
#include "common/launch.cuh"
#include "common/view.cuh"
#include "experts/strip.cuh"

namespace fp8gemm::experts {

constexpr int kCombineThreads = 128;

// kAtOnce rows are in flight together.
template <class Element, int kAtOnce>
__global__ void __launch_bounds__(kCombineThreads) combine(__grid_constant__ Combine const job) {
  using quantize::kWidth;
  int const across = (job.out.columns + kWidth - 1) / kWidth, top_k = job.routing.top_k;
  unsigned const index = blockIdx.x * kCombineThreads + threadIdx.x;
  int const token = index / across, column = index % across * kWidth;
  release_following_kernel();
  wait_for_preceding_kernel();
  if (token >= job.out.rows) return;

  auto const* const rows = static_cast<__nv_bfloat16 const*>(job.rows.data) + column;
  float sums[kWidth] = {};
  for (int first = token * top_k, end = first + top_k; first < end; first += kAtOnce) {
    int places[kAtOnce];
    float weights[kAtOnce];
    quantize::Vector<__nv_bfloat16> values[kAtOnce];
#pragma unroll
    for (int i = 0; i < kAtOnce; ++i) {
      places[i] = first + i < end ? job.places[first + i] : -1;
      if (places[i] >= job.rows.rows) places[i] = -1;
    }
    gather(job.routing.weights, 1.0f, weights,
           [&](int i) { return first + i < end ? first + i : -1; });
#pragma unroll
    for (int i = 0; i < kAtOnce; ++i) {
      auto const* const source = reinterpret_cast<uint4 const*>(rows + places[i] * job.rows.pitch);
      values[i].words[0] = places[i] >= 0 ? __ldcs(source) : uint4{};
    }
#pragma unroll
    for (int i = 0; i < kAtOnce; ++i) {
      float const weight = places[i] >= 0 ? weights[i] : 0.0f;  // It may be NaN otherwise.
#pragma unroll
      for (int j = 0; j < kWidth; ++j) sums[j] = fmaf(weight, values[i][j], sums[j]);
    }
  }

  store_wide(static_cast<Element*>(job.out.data) + token * job.out.pitch + column, sums,
             job.out.columns - column);
}

inline Error launch_combine(Combine const& job, Queue queue) {
  int64_t const across = (job.out.columns + quantize::kWidth - 1) / quantize::kWidth;
  if (job.out.rows * across > INT_MAX) return "there are too many tokens";
  int64_t const blocks = (job.out.rows * across + kCombineThreads - 1) / kCombineThreads;
  return with_element(job.out.type, [&](auto element) {
    using Element = decltype(element);
    auto const kernel = job.routing.top_k <= 4 ? combine<Element, 4> : combine<Element, 8>;
    return queue.launch(kernel, job, blocks, kCombineThreads);
  });
}

using CombineStep = SimpleStep<Combine, launch_combine>;

}  // namespace fp8gemm::experts
