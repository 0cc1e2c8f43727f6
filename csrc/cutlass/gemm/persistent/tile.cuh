// A block's place in its cluster, and a piece of work.
#pragma once

#include <cute/arch/cluster_sm90.hpp>

#include "common/warp.cuh"
#include "gemm/persistent/params.cuh"
#include "gemm/persistent/traits.cuh"
#include "scheduler/groups.cuh"

namespace fp8gemm::persistent {

struct Seat {
  int m, n, split;

  // Clusters follow each other along z. The cluster's own registers are slower to read.
  CUTLASS_DEVICE static Seat mine(Grid const& grid) {
    return {int(blockIdx.x), int(blockIdx.y), grid.splits.rem(blockIdx.z)};
  }

  CUTLASS_DEVICE int rank(Grid const& grid) const {
    return m + grid.cluster_m * (n + grid.cluster_n * split);
  }
};

// A cluster that overhangs the output has tiles that start at or beyond m_end or n_end.
struct Tile {
  int batch;
  int m, n;
  int m_end, n_end;
  int k_begin, k_end;     // In stages.
  int k_origin, k_shift;  // Only for groups along K: see Scheduler::confine_along_k.
};

// A tensor that all batches share has a tensor map with a single batch.
template <class Tensor>
CUTLASS_DEVICE int batch_coordinate(Tensor const& tensor, Tile const& tile) {
  return tensor.batch_stride != 0 ? tile.batch : 0;
}

}  // namespace fp8gemm::persistent
