// Into and out of the products' rows, for tokens that come in a batch for each expert. Only those
// that count are touched, however much room the batches have.
#pragma once

#include <algorithm>

#include "common/dependent_launch.cuh"
#include "common/launch.cuh"
#include "experts/strip.cuh"

namespace fp8gemm::experts {

constexpr int kBatchThreads = 256;

// A block's expert, and that expert's rows. Every warp works them out for itself.
struct OwnBatch {
  int expert, count, first_row = 0, end_row;

  __device__ __forceinline__ OwnBatch(Batches const& batches, int window)
      : expert(blockIdx.x % batches.experts), batches_(batches) {
    auto const count_of = [&](int which) {
      return min(max(batches.counts[which], batches.skipped) - batches.skipped, window);
    };
    auto const padded = [&](int rows) {
      return (rows + batches.alignment - 1) & -batches.alignment;
    };
    release_following_kernel();
    wait_for_preceding_kernel();
    for (int i = lane_index(); i < expert; i += kWarpThreads) first_row += padded(count_of(i));
    first_row = __reduce_add_sync(~0u, first_row);
    count = count_of(expert);
    end_row = first_row + padded(count);
  }

  // Whole warps call visit(token, column, values left in the row), which are none past the last.
  template <class Visit>
  __device__ __forceinline__ void for_each_strip(int columns, Visit visit) const {
    int const across = strips_across(columns), end = count * across;
    for (int index = blockIdx.x / batches_.experts * kBatchThreads + threadIdx.x;
         index - lane_index() < end; index += gridDim.x / batches_.experts * kBatchThreads) {
      int const column = index % across * kStripWidth;
      visit(index / across, column, index < end ? columns - column : 0);
    }
  }

 private:
  Batches const& batches_;
};

template <class Element, bool kQuantized>
__global__ void __launch_bounds__(kBatchThreads) join(__grid_constant__ Join const job) {
  OwnBatch const own(job.batches, job.x.values.rows);
  if (blockIdx.x == own.expert && threadIdx.x == 0) job.ends[own.expert] = own.end_row;
  own.for_each_strip(job.x.values.columns, [&](int token, int column, int count) {
    Packed<kQuantized> const packed(
        job.out, load_input<Element>(job.x, token, column, count, own.expert, job.batches.stride));
    if (count > 0) packed.store(job.out, own.first_row + token, column);
  });
}

template <class Element>
__global__ void __launch_bounds__(kBatchThreads) split(__grid_constant__ Split const job) {
  OwnBatch const own(job.batches, job.out.rows);
  auto* const batch = static_cast<Element*>(job.out.data) + own.expert * job.batches.stride;
  own.for_each_strip(job.out.columns, [&](int token, int column, int count) {
    Strip<__nv_bfloat16> strip;
    strip.load(job.rows, own.first_row + token, column, count);
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      int const first = i * quantize::kWidth;
      store_wide(batch + token * job.out.pitch + column + first, strip.halves[i], count - first);
    }
  });
}

// Enough that the few experts which have most of the tokens still fill the GPU.
inline int64_t blocks_for(Batches const& batches, Tokens const& window, Queue queue) {
  int64_t const strips = int64_t(window.rows) * strips_across(window.columns);
  return batches.experts * std::min<int64_t>((strips + kBatchThreads - 1) / kBatchThreads,
                                             16 * queue.sm_count / batches.experts + 1);
}

inline Error launch_join(Join const& job, Queue queue) {
  return with_forms(job.x, job.out, [&](auto element, auto quantizes) {
    return queue.launch(join<decltype(element), quantizes>, job,
                        blocks_for(job.batches, job.x.values, queue), kBatchThreads);
  });
}

inline Error launch_split(Split const& job, Queue queue) {
  return with_element(job.out.type, [&](auto element) {
    return queue.launch(split<decltype(element)>, job, blocks_for(job.batches, job.out, queue),
                        kBatchThreads);
  });
}

using JoinStep = SimpleStep<Join, launch_join>;
using SplitStep = SimpleStep<Split, launch_split>;

}  // namespace fp8gemm::experts
