// The routing for products that gather their tokens, and for layers that have gradients and so move
// them themselves. The first blocks sort the pairs, while the others quantise each token once.
#pragma once

#include <cutlass/fast_math.h>

#include <algorithm>

#include "common/launch.cuh"
#include "experts/router.cuh"

namespace fp8gemm::experts {

struct RouteParams {
  Route job;
  int sorters, pairs_each;
  cutlass::FastDivmod across;  // Strips of a token.
};

__device__ __forceinline__ void sort_pairs(Route const& job, int pairs_each) {
  __shared__ Router router;
  Scatter const& scatter = job.scatter;
  int const begin = blockIdx.x * pairs_each;
  int const end = min(begin + pairs_each, scatter.x.values.rows * scatter.routing.top_k);
  router.run(scatter, begin, end, job.sources);
  sync_block();
  for (int pair = begin + threadIdx.x; pair < end; pair += kScatterThreads) {
    int const row = scatter.places[pair] = router[pair - begin];
    if (row >= 0) job.sources[row] = pair / job.divisor;
  }
  if (blockIdx.x != 0) return;  // Only this block has seen the ends written.
  for (int row = scatter.ends[scatter.routing.experts - 1] + threadIdx.x; row < job.rows;
       row += kScatterThreads) {
    job.sources[row] = -1;
  }
}

template <class Element, bool kQuantized>
__device__ __forceinline__ void pack_tokens(RouteParams const& params) {
  Scatter const& job = params.job.scatter;
  constexpr int kAtOnce = sizeof(Element) <= 2 ? 3 : 2;
  Tokens const& x = job.x.values;
  auto const& across = params.across;
  int const end = x.rows * across, step = (gridDim.x - params.sorters) * kScatterThreads;
  wait_for_preceding_kernel();
  for (int first = (blockIdx.x - params.sorters) * kScatterThreads + threadIdx.x;
       first - lane_index() < end; first += kAtOnce * step) {
    Strip<Element> strips[kAtOnce];
#pragma unroll
    for (int i = 0; i < kAtOnce; ++i) {
      int const index = first + i * step, column = across.rem(index) * kStripWidth;
      strips[i] = load_input<Element>(job.x, across.div(index), column,
                                      index < end ? x.columns - column : 0);
    }
#pragma unroll
    for (int i = 0; i < kAtOnce; ++i) {
      int const index = first + i * step;
      Packed<kQuantized> const packed(job.out, strips[i]);
      if (index < end) packed.store(job.out, across.div(index), across.rem(index) * kStripWidth);
    }
  }
}

template <class Element, bool kQuantized>
__global__ void __launch_bounds__(kScatterThreads)
    route(__grid_constant__ RouteParams const params) {
  release_following_kernel();
  if (blockIdx.x < params.sorters) return sort_pairs(params.job, params.pairs_each);
  pack_tokens<Element, kQuantized>(params);
}

inline Error launch_route(Route const& job, Queue queue) {
  constexpr int kFewestPairs = 256;
  Scatter const& scatter = job.scatter;
  Tokens const& x = scatter.x.values;
  int64_t const strips =
      scatter.out.data != nullptr ? int64_t(x.rows) * strips_across(x.columns) : 0;
  if (strips > INT_MAX / 2) return "there are too many tokens";
  int const pairs = x.rows * scatter.routing.top_k;
  int const spared = strips != 0 ? std::max(queue.sm_count / 4, 1) : queue.sm_count;
  int const pairs_each = std::clamp((pairs + spared - 1) / spared, kFewestPairs, kMostOwnPairs);
  int const sorters = (pairs + pairs_each - 1) / pairs_each;
  int const packers = std::min<int64_t>((strips + kScatterThreads - 1) / kScatterThreads,
                                        std::max(queue.sm_count - sorters, spared));
  return with_forms(scatter.x, scatter.out, [&](auto element, auto quantizes) {
    return queue.launch(route<decltype(element), quantizes>,
                        {job, sorters, pairs_each, std::max(strips_across(x.columns), 1)},
                        sorters + packers, kScatterThreads);
  });
}

using RouteStep = SimpleStep<Route, launch_route>;

}  // namespace fp8gemm::experts
