// Gives pairs their rows. A block counts all pairs for itself, which costs less than a second
// launch would, and leaves blocks nothing to agree on.
#pragma once

#include <cub/block/block_scan.cuh>

#include "common/barrier.cuh"
#include "common/dependent_launch.cuh"
#include "experts/strip.cuh"

namespace fp8gemm::experts {

constexpr int kMaxExperts = 1024;
constexpr int kScatterThreads = 1024;
constexpr int kMostOwnPairs = 8192;

class Router {
 public:
  // Called by the whole block, which then has to synchronise. The pairs from `begin` to `end` are
  // its own. If there are `sources`, it marks the padding among them.
  __device__ __forceinline__ void run(Scatter const& job, int begin, int end, int32_t* sources) {
    int const expert = threadIdx.x;
    earlier_[expert] = later_[expert] = 0;
    sync_block();
    wait_for_preceding_kernel();
    with_ids(job.routing, [&](auto const* ids) {
      using Id = std::decay_t<decltype(*ids)>;
      count(ids, job.x.values.rows * job.routing.top_k, Id(job.routing.experts), begin, end);
    });
    sync_block();

    int const before = earlier_[expert],
              all = expert < job.routing.experts ? before + later_[expert] : 0;
    int const padded = (all + job.alignment - 1) & -job.alignment;
    int first_row;
    Scan(scan_).ExclusiveSum(padded, first_row);
    earlier_[expert] = first_row + before;
    if (blockIdx.x == 0 && expert < job.routing.experts) {
      job.ends[expert] = first_row + padded;
      for (int row = all; sources != nullptr && row < padded; ++row) sources[first_row + row] = -1;
    }
    sync_block();
    if (threadIdx.x < kWarpThreads) place(end - begin);
  }

  // The row of one of the block's own pairs, or -1.
  __device__ __forceinline__ int operator[](int own_pair) const { return own_[own_pair]; }

 private:
  using Scan = cub::BlockScan<int, kScatterThreads, cub::BLOCK_SCAN_WARP_SCANS>;
  static_assert(kMaxExperts == kScatterThreads);

  // Every block goes through all pairs, so each instruction counts. Those without an expert are
  // counted too, past the last one.
  template <class Id>
  __device__ __forceinline__ void count(Id const* ids, int pairs, Id experts, int begin, int end) {
    constexpr int kAtOnce = 8;
    auto const load = [=](int pair, int limit) { return pair < limit ? ids[pair] : experts; };
    Id own = load(begin + threadIdx.x, end);
#pragma unroll 1
    for (int first = threadIdx.x; first < pairs; first += kAtOnce * kScatterThreads) {
      Id loaded[kAtOnce];
#pragma unroll
      for (int i = 0; i < kAtOnce; ++i) loaded[i] = load(first + i * kScatterThreads, pairs);
#pragma unroll
      for (int i = 0; i < kAtOnce; ++i) {
        bool const is_earlier = first < begin - i * kScatterThreads;
        atomicAdd((is_earlier ? earlier_ : later_) + int(min(loaded[i], experts)), 1);
      }
    }
#pragma unroll 1
    for (int pair = begin + threadIdx.x; pair < end; pair += kScatterThreads) {
      own_[pair - begin] = own < experts ? int(own) : -1;
      own = load(pair + kScatterThreads, end);
    }
  }

  // One warp turns the own pairs' experts into rows, in order, so that every run gives the same.
  __device__ __forceinline__ void place(int pairs) {
    for (int pair = threadIdx.x; pair - int(threadIdx.x) < pairs; pair += kWarpThreads) {
      int const expert = pair < pairs ? own_[pair] : -1;
      unsigned const alike = __match_any_sync(~0u, expert);
      int const row =
          expert >= 0 ? earlier_[expert] + __popc(alike & ((1u << threadIdx.x) - 1)) : -1;
      __syncwarp();
      if (expert >= 0) own_[pair] = row;
      if (expert >= 0 && alike >> threadIdx.x == 1) earlier_[expert] = row + 1;
      __syncwarp();
    }
  }

  int earlier_[kMaxExperts + 1],
      later_[kMaxExperts + 1];  // The first becomes each expert's next row.
  int own_[kMostOwnPairs];
  Scan::TempStorage scan_;
};

}  // namespace fp8gemm::experts
