// The routing alone, for the layers that have gradients and so move their tokens themselves.
#pragma once

#include "experts/scatter.cuh"

namespace fp8gemm::experts {

__global__ void __launch_bounds__(kScatterThreads) route(__grid_constant__ Route const whole) {
  __shared__ Router router;
  Scatter const& job = whole.scatter;
  int const begin = blockIdx.x * kScatterThreads, pair = begin + threadIdx.x;
  int const end = min(begin + kScatterThreads, job.x.rows * job.routing.top_k);
  release_following_kernel();
  router.run(job, begin, end);
  __syncthreads();
  if (pair < end) {
    int const row = job.places[pair] = router[threadIdx.x];
    if (row >= 0) job.token_rows[row] = pair;
  }
  if (blockIdx.x != 0) return;  // Only this block has seen the ends written.
  for (int row = job.ends[job.routing.experts - 1] + threadIdx.x; row < whole.rows;
       row += kScatterThreads) {
    job.token_rows[row] = -1;
  }
}

inline Error launch_route(Route const& job, Queue queue) {
  int const pairs = job.scatter.x.rows * job.scatter.routing.top_k;
  return queue.launch(route, job, (pairs + kScatterThreads - 1) / kScatterThreads, kScatterThreads);
}

using RouteStep = SimpleStep<Route, launch_route>;

}  // namespace fp8gemm::experts
