// The whole layer for a few tokens, in two launches with no sorting and no quantisation.
//
// Each expert then has about one token, so the layer is a stream of weights. A block takes 16 rows
// of them, and its warps take turns along those rows.
#pragma once

#include <cutlass/fast_math.h>

#include "common/barrier.cuh"
#include "common/dependent_launch.cuh"
#include "common/launch.cuh"
#include "common/view.cuh"
#include "epilogue/activation.cuh"
#include "experts/sweep.cuh"

namespace fp8gemm::experts {

struct DirectParams {
  Direct job;
  cutlass::FastDivmod blocks_each;  // For a pair, or in the second kernel for a token.
  cutlass::FastDivmod row_chunks;
};

__device__ __forceinline__ void load_bias(float (&value)[1], View const& bias, int expert,
                                          int row) {
  gather(bias, 0.0f, value, [&](int) {
    return expert < 0 ? -1 : expert * bias.batch_stride + row * bias.column_stride;
  });
}

// The sum of row i, in lane i of the first warp.
__device__ __forceinline__ float sum_of_block(float (&sums)[2]) {
  __shared__ float parts[E4m3Coding::kMostWarps][kSweepRows];
#pragma unroll
  for (int i = 0; i < 2; ++i) {
    sums[i] += __shfl_xor_sync(~0u, sums[i], 1);
    sums[i] += __shfl_xor_sync(~0u, sums[i], 2);
    if (threadIdx.x % kChunkLanes == 0)
      parts[threadIdx.y][8 * i + threadIdx.x / kChunkLanes] = sums[i];
  }
  sync_block();
  float total = 0.0f;
  for (int warp = 0; threadIdx.y == 0 && warp < blockDim.y; ++warp)
    total += parts[warp][threadIdx.x % kSweepRows];
  return total;
}

// A block computes inner values of one pair. With a gate, half of its rows are the up projection's.
template <class Coding, class Element>
__global__ void __launch_bounds__(Coding::kMostWarps* kWarpThreads)
    direct_gate_up(__grid_constant__ DirectParams const params) {
  Direct const& job = params.job;
  int part;
  int const pair = params.blocks_each.divmod(part, blockIdx.x), token = pair / job.routing.top_k;
  int const channels = job.is_gated ? kSweepRows / 2 : kSweepRows;
  auto const row_at = [&](unsigned i) -> int {
    return part * channels + i % 8 + i / 8 % 2 * (job.is_gated ? job.inner.columns : 8);
  };
  int const rows[] = {row_at(threadIdx.x / kChunkLanes), row_at(threadIdx.x / kChunkLanes + 8)};
  // In this order, so that the second kernel may read at once all that this one does not write.
  wait_for_preceding_kernel();
  release_following_kernel();
  int const expert = expert_of(job.routing, pair);
  if (expert < 0) return;

  float sums[2] = {}, weight[1] = {}, bias[1] = {};
#pragma unroll 1
  for (int first = threadIdx.y * kSweepChunks; first < params.row_chunks;
       first += blockDim.y * kSweepChunks) {
    auto const chunk_at = [&](int c) -> Chunk {
      return {expert, unsigned(first + c) * Sweep<Coding>::kChunkValues, token, 1.0f};
    };
    Sweep<Coding> const sweep(job.gate_up, rows, job.x.columns, chunk_at);
    if (first == 0) {  // Behind the weights, their latency is free.
      gather(job.routing.input_weights, 1.0f, weight, [&](int) { return pair; });
      load_bias(bias, job.gate_up.bias, expert, row_at(threadIdx.x));
    }
    sweep.template add_to<Element>(sums, job.x);
  }
  float const gate = fmaf(sum_of_block(sums), weight[0], bias[0]),
              up = __shfl_down_sync(~0u, gate, 8);
  if (threadIdx.y != 0 || threadIdx.x >= channels) return;
  auto* const inner = static_cast<__nv_bfloat16*>(job.inner.data) + pair * job.inner.pitch;
  epilogue::with_activation(job.activation, [&](auto kind) {
    inner[part * channels + threadIdx.x] =
        kind.of_gate(gate) * (job.is_gated ? kind.of_up(up) : 1.0f);
  });
}

// A block computes 16 results of one token. Its warps walk along the rows of all its experts.
template <class Coding, class Element>
__global__ void __launch_bounds__(Coding::kMostWarps* kWarpThreads)
    direct_down(__grid_constant__ DirectParams const params) {
  Direct const& job = params.job;
  int part;
  int const token = params.blocks_each.divmod(part, blockIdx.x), top_k = job.routing.top_k;
  int const row = part * kSweepRows + threadIdx.x / kChunkLanes, rows[] = {row, row + 8};
  release_following_kernel();

  // Lane j has the token's j-th expert and its weight.
  int const own_pair = threadIdx.x < top_k ? token * top_k + threadIdx.x : -1;
  int const own_expert = own_pair >= 0 ? expert_of(job.routing, own_pair) : -1;
  float own_weight[1], sums[2] = {};
  gather(job.routing.weights, 1.0f, own_weight, [&](int) { return own_pair; });
  for (int first = threadIdx.y * kChunkLanes; job.down.bias.data != nullptr && first < top_k;
       first += blockDim.y * kChunkLanes) {
    int const slot = first + threadIdx.x % kChunkLanes, expert = __shfl_sync(~0u, own_expert, slot);
    float const share = __shfl_sync(~0u, own_weight[0], slot);
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      float bias[1];
      load_bias(bias, job.down.bias, expert, rows[i]);
      if (expert >= 0) sums[i] += share * bias[0];
    }
  }
#pragma unroll 1
  for (int first = threadIdx.y * kSweepChunks; first < top_k * params.row_chunks;
       first += blockDim.y * kSweepChunks) {
    auto const chunk_at = [&](int c) -> Chunk {
      int along;
      int const slot = params.row_chunks.divmod(along, first + c);
      int const expert = __shfl_sync(~0u, own_expert, slot);
      float const share = __shfl_sync(~0u, own_weight[0], slot);
      bool const exists = slot < top_k && expert >= 0;
      return {expert,
              unsigned(exists ? along : params.row_chunks.divisor) * Sweep<Coding>::kChunkValues,
              token * top_k + slot, exists ? share : 0.0f};
    };
    Sweep<Coding> const sweep(job.down, rows, job.inner.columns, chunk_at);
    wait_for_preceding_kernel();
    sweep.template add_to<__nv_bfloat16>(sums, job.inner);
  }
  float const total = sum_of_block(sums);
  if (threadIdx.y != 0 || threadIdx.x >= kSweepRows) return;
  static_cast<Element*>(job.out.data)[token * job.out.pitch + part * kSweepRows + threadIdx.x] =
      static_cast<Element>(total);
}

// As many warps as let all blocks run at once, or a few where they cannot. They get equal numbers
// of sweeps. An SM has the registers for `resident` of them.
template <class Coding>
dim3 direct_threads(int chunks, int64_t blocks, int resident, Queue queue) {
  int64_t const at_once = int64_t(resident) * queue.sm_count / blocks;
  int const most = at_once < 2 ? 4 : std::min<int64_t>(at_once, Coding::kMostWarps);
  int const sweeps = cutlass::ceil_div(chunks, kSweepChunks);
  return dim3(kWarpThreads, cutlass::ceil_div(sweeps, cutlass::ceil_div(sweeps, most)));
}

template <class Coding, class Element>
Error launch_direct_as(Direct const& job, Queue queue) {
  constexpr int kChunkValues = Sweep<Coding>::kChunkValues;
  int each = job.inner.columns * (job.is_gated ? 2 : 1) / kSweepRows;
  int chunks = cutlass::ceil_div(job.x.columns, kChunkValues);
  int64_t blocks = int64_t(job.x.rows) * job.routing.top_k * each;
  FP8GEMM_TRY(queue.launch(direct_gate_up<Coding, Element>, {job, each, chunks}, blocks,
                           direct_threads<Coding>(chunks, blocks, 12, queue)));
  each = job.x.columns / kSweepRows, blocks = int64_t(job.x.rows) * each;
  chunks = cutlass::ceil_div(job.inner.columns, kChunkValues);
  return queue.launch(direct_down<Coding, Element>, {job, each, chunks}, blocks,
                      direct_threads<Coding>(job.routing.top_k * chunks, blocks, 16, queue));
}

// Rows of weights are multiples of 16 bytes, those of x are aligned, and top_k is at most a warp.
// Beside FP4, x is bf16.
inline Error launch_direct(Direct const& job, Queue queue) {
  if (job.micro_block == 16) return launch_direct_as<Fp4Coding<16>, __nv_bfloat16>(job, queue);
  if (job.micro_block == 32) return launch_direct_as<Fp4Coding<32>, __nv_bfloat16>(job, queue);
  return with_element(job.x.type, [&](auto element) {
    return launch_direct_as<E4m3Coding, decltype(element)>(job, queue);
  });
}

using DirectStep = SimpleStep<Direct, launch_direct>;

}  // namespace fp8gemm::experts
