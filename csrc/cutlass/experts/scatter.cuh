// Routing, quantisation and gather in one launch, which reads each token once.
//
// A block takes a stretch of the tokens' strips. It counts all pairs for itself, which costs less
// than a second launch would, and leaves blocks nothing to agree on.
#pragma once

#include <algorithm>
#include <cub/block/block_scan.cuh>

#include "common/dependent_launch.cuh"
#include "common/launch.cuh"
#include "common/view.cuh"
#include "experts/strip.cuh"

namespace fp8gemm::experts {

constexpr int kMaxExperts = 1024;
constexpr int kScatterThreads = 1024;
constexpr int kMostOwnPairs = 8192;

struct ScatterParams {
  Scatter job;
  int stretch;  // In strips, and a multiple of a warp.
};

class Router {
 public:
  // Called by the whole block, which then has to synchronise. The pairs from `begin` to `end` are
  // its own.
  __device__ __forceinline__ void run(Scatter const& job, int begin, int end) {
    int const expert = threadIdx.x;
    earlier_[expert] = later_[expert] = 0;
    __syncthreads();
    wait_for_preceding_kernel();
    count(job, begin, end);
    __syncthreads();

    int const before = earlier_[expert], all = before + later_[expert];
    int const padded = (all + job.alignment - 1) & -job.alignment;
    int first_row;
    Scan(scan_).ExclusiveSum(padded, first_row);
    earlier_[expert] = first_row + before;
    if (blockIdx.x == 0 && expert < job.routing.experts) {
      job.ends[expert] = first_row + padded;
      for (int row = all; job.token_rows != nullptr && row < padded; ++row) {
        job.token_rows[first_row + row] = -1;
      }
    }
    __syncthreads();
    if (threadIdx.x < kWarpThreads) place(end - begin);
  }

  // The row of one of the block's own pairs, or -1.
  __device__ __forceinline__ int operator[](int own_pair) const { return own_[own_pair]; }

 private:
  using Scan = cub::BlockScan<int, kScatterThreads, cub::BLOCK_SCAN_WARP_SCANS>;
  static_assert(kMaxExperts == kScatterThreads);

  __device__ __forceinline__ void count(Scatter const& job, int begin, int end) {
    constexpr int kAtOnce = 8;
    int const pairs = job.x.rows * job.routing.top_k;
    for (int first = threadIdx.x; first < pairs; first += kAtOnce * kScatterThreads) {
      int experts[kAtOnce];
#pragma unroll
      for (int i = 0; i < kAtOnce; ++i) {
        int const pair = first + i * kScatterThreads;
        experts[i] = pair < pairs ? expert_of(job.routing, pair) : -1;
      }
#pragma unroll
      for (int i = 0; i < kAtOnce; ++i) {
        int const pair = first + i * kScatterThreads;
        if (experts[i] >= 0) atomicAdd((pair < begin ? earlier_ : later_) + experts[i], 1);
        if (pair >= begin && pair < end) own_[pair - begin] = experts[i];
      }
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

  int earlier_[kMaxExperts], later_[kMaxExperts];  // The first becomes each expert's next row.
  int own_[kMostOwnPairs];
  Scan::TempStorage scan_;
};

template <class Element, bool kQuantized>
__global__ void __launch_bounds__(kScatterThreads)
    scatter_tokens(__grid_constant__ ScatterParams const params) {
  __shared__ Router router;
  Scatter const& job = params.job;
  int const across = strips_across(job.x.columns), top_k = job.routing.top_k;
  int const begin = blockIdx.x * params.stretch;
  int const end = min(begin + params.stretch, job.x.rows * across);
  int const first_token = begin / across;
  auto load = [&](int index) {
    Strip<Element> strip;
    int const column = index % across * kStripWidth;
    strip.load(job.x, index / across, column, index < end ? job.x.columns - column : 0);
    return strip;
  };

  release_following_kernel();
  router.run(job, first_token * top_k, ((end - 1) / across + 1) * top_k);
  Strip<Element> next = load(begin + threadIdx.x);
  __syncthreads();
  for (int index = begin + threadIdx.x; index - lane_index() < end; index += kScatterThreads) {
    Packed<kQuantized> const packed(job.out, next);
    next = load(index + kScatterThreads);
    int const token = index / across, column = index % across * kStripWidth;
    if (index >= end) continue;
    if (job.token_rows != nullptr) {
      packed.store(job.out, token, column);
    } else if (column < job.x.columns) {
      for (int slot = 0; slot < top_k; ++slot) {
        int const row = router[(token - first_token) * top_k + slot];
        if (row < 0) continue;
        if (job.routing.input_weights.data == nullptr) {
          packed.store(job.out, row, column);
        } else {
          float weight[1];
          gather(job.routing.input_weights, 1.0f, weight,
                 [&](int) { return token * top_k + slot; });
          packed.times(weight[0]).store(job.out, row, column);
        }
      }
    }
  }

  // The block in which a token begins reports its pairs.
  int const end_pair = (end + across - 1) / across * top_k;
  for (int pair = (begin + across - 1) / across * top_k + threadIdx.x; pair < end_pair;
       pair += kScatterThreads) {
    int const row = job.places[pair] = router[pair - first_token * top_k];
    if (job.token_rows != nullptr && row >= 0) job.token_rows[row] = pair / top_k;
  }
}

class ScatterStep {
 public:
  using Arguments = Scatter;

  Error plan(Scatter const& job, Options const& options, int64_t&) {
    constexpr int kShortest = 128;
    int64_t const across = strips_across(job.x.columns), strips = job.x.rows * across;
    // A stretch may begin and end inside a token.
    int64_t const longest = (kMostOwnPairs / job.routing.top_k - 2) * across;
    if (strips > INT_MAX / 2 || longest < kWarpThreads) return "there are too many tokens or pairs";
    int64_t const even = (strips + options.sm_count - 1) / options.sm_count + kWarpThreads - 1;
    stretch_ = std::min(std::max<int64_t>(even, kShortest), longest) / kWarpThreads * kWarpThreads;
    blocks_ = (strips + stretch_ - 1) / stretch_;
    overlap_ = options.dependent_launch;
    return nullptr;
  }

  Error launch(Scatter const& job, void*, cudaStream_t stream) const {
    return with_element(job.x.type, [&](auto element) {
      using Element = decltype(element);
      auto const kernel = job.out.scaling.scale != nullptr ? scatter_tokens<Element, true>
                                                           : scatter_tokens<Element, false>;
      return Queue{stream, overlap_}.launch(kernel, {job, stretch_}, blocks_, kScatterThreads);
    });
  }

 private:
  int stretch_, blocks_;
  bool overlap_;
};

}  // namespace fp8gemm::experts
