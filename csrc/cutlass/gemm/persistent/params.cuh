// What the host hands to the kernel.
#pragma once

#include <cuda.h>

#include <type_traits>

#include "common/abi.h"
#include "scheduler/tile_order.cuh"

namespace fp8gemm::persistent {

// A block's cluster is cluster_m x cluster_n tiles, each computed in `splits` pieces along K.
struct Grid {
  int cluster_m, cluster_n;
  cutlass::FastDivmod splits;
  int clusters;
};

// What all groups have in common when M or N is ragged. The other of the two axes is the even one.
struct GroupShape {
  cutlass::FastDivmod cluster_rows;  // Along the ragged axis.
  cutlass::FastDivmod even_clusters;
  cutlass::FastDivmod band;  // band_width x even_clusters.
  int band_width;
};

// Shared memory, in bytes from its start. The operand stages come first.
struct SharedLayout {
  int stages;
  int staging, staging_slots;  // Output on its way to TMA; so many chunks per warp.
  int partials;                // Partial sums from the other blocks of a split.
  int block_scales;
  int control;
  int groups;
  int bytes;
};

struct OperandMaps {
  CUtensorMap whole;
  CUtensorMap edge;  // For the slice in which the operand ends, if there is one.
};

// How one operand gets into shared memory.
struct Feed {
  uint64_t policy;  // For L2.
  int sharers;      // A bit for each block that shares a tile, counted from the first one's rank.
  int slice_rows;   // What each of them loads.
  int tile_rows;    // What they load together.
  bool has_edge;
};

// What threads read lies together, since each line that misses the constant cache delays a warp.
struct Params {
  OperandMaps maps_a, maps_b;
  CUtensorMap map_out;
  Feed a, b;
  Grid grid;
  TileOrder order;
  GroupShape groups;
  SharedLayout shared;
  int prefetch;  // How many K blocks of weights go to L2 ahead of the dependency wait.
  int release;   // After how many K blocks the next kernel may start.
  bool settled_groups;
  Gemm gemm;
};

struct GatedParams : Params {
  OperandMaps maps_up;  // It is fed like the gate's weights.
};

template <class T>
using ParamsOf = std::conditional_t<T::kGated, GatedParams, Params>;

}  // namespace fp8gemm::persistent
