// Routing, quantisation and the copy to each pair's row in one launch, which reads each token once.
// A block takes a stretch of the tokens' strips.
#pragma once

#include <algorithm>

#include "common/launch.cuh"
#include "common/view.cuh"
#include "experts/router.cuh"

namespace fp8gemm::experts {

struct ScatterParams {
  Scatter job;
  int stretch;  // In strips, and a multiple of a warp.
};

template <class Element, bool kQuantized>
__global__ void __launch_bounds__(kScatterThreads)
    scatter_tokens(__grid_constant__ ScatterParams const params) {
  __shared__ Router router;
  Scatter const& job = params.job;
  Tokens const& x = job.x.values;
  int const across = strips_across(x.columns), top_k = job.routing.top_k;
  int const begin = blockIdx.x * params.stretch, end = min(begin + params.stretch, x.rows * across);
  int const first_token = begin / across;
  auto load = [&](int index) {
    int const column = index % across * kStripWidth;
    return load_input<Element>(job.x, index / across, column, index < end ? x.columns - column : 0);
  };

  release_following_kernel();
  router.run(job, first_token * top_k, ((end - 1) / across + 1) * top_k, nullptr);
  Strip<Element> next = load(begin + threadIdx.x);
  sync_block();
  for (int index = begin + threadIdx.x; index - lane_index() < end; index += kScatterThreads) {
    Packed<kQuantized> const packed(job.out, next);
    next = load(index + kScatterThreads);
    int const token = index / across, column = index % across * kStripWidth;
    if (index >= end || column >= x.columns) continue;
    for (int slot = 0; slot < top_k; ++slot) {
      int const row = router[(token - first_token) * top_k + slot];
      if (row < 0) continue;
      if (job.routing.input_weights.data == nullptr) {
        packed.store(job.out, row, column);
      } else {
        float weight[1];
        gather(job.routing.input_weights, 1.0f, weight, [&](int) { return token * top_k + slot; });
        packed.times(weight[0]).store(job.out, row, column);
      }
    }
  }

  // The block in which a token begins reports its pairs.
  int const end_pair = (end + across - 1) / across * top_k;
  for (int pair = (begin + across - 1) / across * top_k + threadIdx.x; pair < end_pair;
       pair += kScatterThreads) {
    job.places[pair] = router[pair - first_token * top_k];
  }
}

inline Error launch_scatter(Scatter const& job, Queue queue) {
  constexpr int kShortest = 128;
  int64_t const across = strips_across(job.x.values.columns), strips = job.x.values.rows * across;
  // A stretch may begin and end inside a token.
  int64_t const longest = (kMostOwnPairs / job.routing.top_k - 2) * across;
  if (strips > INT_MAX / 2 || longest < kWarpThreads) return "there are too many tokens or pairs";
  int64_t const even = (strips + queue.sm_count - 1) / queue.sm_count + kWarpThreads - 1;
  int const stretch =
      std::min(std::max<int64_t>(even, kShortest), longest) / kWarpThreads * kWarpThreads;
  return with_forms(job.x, job.out, [&](auto element, auto quantizes) {
    return queue.launch(scatter_tokens<decltype(element), quantizes>, {job, stretch},
                        (strips + stretch - 1) / stretch, kScatterThreads);
  });
}

using ScatterStep = SimpleStep<Scatter, launch_scatter>;

}  // namespace fp8gemm::experts
