// The groups of a grouped product. Their sizes stay on the device, so each block lists them itself.
#pragma once

#include "common/barrier.cuh"
#include "common/dependent_launch.cuh"
#include "gemm/persistent/tile.cuh"

namespace fp8gemm::persistent {

// The list has one more entry than there are groups. A group ends where the next one begins.
struct Group {
  int begin;
  int first_index;  // How many clusters of tiles all earlier groups have.
};

template <class Combine>
CUTLASS_DEVICE int scan_warp(int value, Combine combine) {
#pragma unroll
  for (int distance = 1; distance < kWarpThreads; distance *= 2) {
    int const earlier = __shfl_up_sync(~0u, value, distance);
    if (lane_index() >= distance) value = combine(value, earlier);
  }
  return value;
}

// Called by the whole block, which then has to synchronise. An offset below its predecessor makes
// an empty group.
template <class T>
CUTLASS_DEVICE void list_groups(Params const& params, Group* groups) {
  constexpr bool kOffsets = T::kGrouping != Grouping::kMasked;
  int const count = params.gemm.batches;

  if (!params.settled_groups) wait_for_preceding_kernel();
  for (int i = threadIdx.x; i < count; i += T::kThreads) {
    groups[i + 1].begin = group_end<T>(params.gemm, i);
  }
  sync_block();
  if (threadIdx.x < kWarpThreads) {
    Group last{0, 0};
    if (threadIdx.x == 0) groups[0] = last;
    for (int i = threadIdx.x; i - int(threadIdx.x) < count; i += kWarpThreads) {
      int end = i < count ? groups[i + 1].begin : 0, begin = 0;
      if constexpr (kOffsets) {
        end = scan_warp(max(end, last.begin), [](int a, int b) { return max(a, b); });
        begin = __shfl_up_sync(~0u, end, 1);
        if (threadIdx.x == 0) begin = last.begin;
      }
      GroupShape const& shape = params.groups;
      int const clusters =
          shape.cluster_rows.div(end - begin + shape.cluster_rows - 1) * shape.even_clusters;
      Group const next{end,
                       last.first_index + scan_warp(clusters, [](int a, int b) { return a + b; })};
      if (i < count) groups[i + 1] = next;
      last = {__shfl_sync(~0u, next.begin, kWarpThreads - 1),
              __shfl_sync(~0u, next.first_index, kWarpThreads - 1)};
    }
  }
}

}  // namespace fp8gemm::persistent
