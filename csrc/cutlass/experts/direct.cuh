// The whole layer for a few tokens, in two launches with no sorting and no quantisation.
//
// Each expert then has about one token, so the layer is a stream of weights, and ordinary
// arithmetic keeps up with it. A warp takes two rows of weights, which spreads them over all SMs.
#pragma once

#include <cutlass/fast_math.h>

#include "common/dependent_launch.cuh"
#include "common/launch.cuh"
#include "common/view.cuh"
#include "epilogue/activation.cuh"
#include "experts/strip.cuh"

namespace fp8gemm::experts {

constexpr int kDirectWarps = 4;
constexpr int kStripsAtOnce = 4;  // Of each row, in each lane.
constexpr int kWarpStrips = kStripsAtOnce * kWarpThreads;

struct DirectParams {
  Direct job;
  cutlass::FastDivmod units_each;  // Warps for a pair, or in the second kernel blocks for a token.
  cutlass::FastDivmod inner_strips;  // Of a row of the down projection.
};

// The same strip of two rows of one expert's weights.
class WeightStrips {
 public:
  // An expert of -1 gives zeros.
  __device__ __forceinline__ void load(Weights const& weights, int expert, int const (&rows)[2],
                                       int column) {
    Operand const& matrices = weights.matrices;
    View const& scale = matrices.scale;
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      words_[i] = {}, scales_[i] = 0.0f;
      if (expert < 0) continue;
      words_[i] = __ldcs(reinterpret_cast<uint4 const*>(static_cast<uint8_t const*>(matrices.data) +
                                                        expert * matrices.batch_stride +
                                                        rows[i] * matrices.pitch + column));
      scales_[i] =
          static_cast<float const*>(scale.data)[expert * scale.batch_stride +
                                                (rows[i] >> weights.row_shift) * scale.row_stride +
                                                column / kScaleBlock * scale.column_stride];
    }
  }

  template <class Element>
  __device__ __forceinline__ void add_to(float (&sums)[2], Tokens const& tokens, int row,
                                         int column, float factor) const {
    auto const values = *reinterpret_cast<Strip<Element> const*>(
        static_cast<Element const*>(tokens.data) + row * tokens.pitch + column);
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      float sum = 0.0f;
#pragma unroll
      for (int j = 0; j < kStripWidth; j += 2) {
        unsigned const four = reinterpret_cast<unsigned const*>(words_ + i)[j / 4];
        float2 const pair =
            __half22float2(__nv_cvt_fp8x2_to_halfraw2(four >> j % 4 * 8, __NV_E4M3));
        sum = fmaf(pair.y, values[j + 1], fmaf(pair.x, values[j], sum));
      }
      sums[i] = fmaf(sum, factor * scales_[i], sums[i]);
    }
  }

 private:
  uint4 words_[2];
  float scales_[2];
};

__device__ __forceinline__ float sum_of_warp(float value) {
#pragma unroll
  for (int distance = 1; distance < kWarpThreads; distance *= 2) {
    value += __shfl_xor_sync(~0u, value, distance);
  }
  return value;
}

__device__ __forceinline__ void load_biases(float (&biases)[2], View const& bias, int expert,
                                            int const (&rows)[2]) {
  gather(bias, 0.0f, biases,
         [&](int i) { return expert * bias.batch_stride + rows[i] * bias.column_stride; });
}

// A warp computes one inner value of one pair.
template <class Element>
__global__ void __launch_bounds__(kDirectWarps* kWarpThreads)
    direct_gate_up(__grid_constant__ DirectParams const params) {
  Direct const& job = params.job;
  int channel;
  int const pair = params.units_each.divmod(channel, blockIdx.x * kDirectWarps + threadIdx.y);
  int const token = pair / job.routing.top_k;
  int const rows[] = {channel, job.is_gated ? job.inner.columns + channel : channel};
  // In this order, so that the second kernel may read at once all that this one does not write.
  wait_for_preceding_kernel();
  release_following_kernel();
  int const expert = token < job.x.rows ? expert_of(job.routing, pair) : -1;
  if (expert < 0) return;

  constexpr int kStep = kWarpThreads * kStripWidth;
  float sums[2] = {}, biases[2], weight[1];
  gather(job.routing.input_weights, 1.0f, weight, [&](int) { return pair; });
  load_biases(biases, job.gate_up.bias, expert, rows);
  for (int first = threadIdx.x * kStripWidth; first < job.x.columns;
       first += kStripsAtOnce * kStep) {
    WeightStrips strips[kStripsAtOnce];
    auto exists = [&](int i) { return first + i * kStep < job.x.columns; };
#pragma unroll
    for (int i = 0; i < kStripsAtOnce; ++i) {
      strips[i].load(job.gate_up, exists(i) ? expert : -1, rows, first + i * kStep);
    }
#pragma unroll
    for (int i = 0; i < kStripsAtOnce; ++i) {
      if (exists(i)) strips[i].add_to<Element>(sums, job.x, token, first + i * kStep, weight[0]);
    }
  }
  float const gate = sum_of_warp(sums[0]) + biases[0], up = sum_of_warp(sums[1]) + biases[1];
  if (threadIdx.x != 0) return;
  epilogue::with_activation(job.activation, [&](auto kind) {
    static_cast<__nv_bfloat16*>(job.inner.data)[pair * job.inner.pitch + channel] =
        kind.of_gate(gate) * (job.is_gated ? kind.of_up(up) : 1.0f);
  });
}

// A block computes two results of one token. Its threads walk along the rows of all its experts.
template <class Element>
__global__ void __launch_bounds__(kDirectWarps* kWarpThreads)
    direct_down(__grid_constant__ DirectParams const params) {
  Direct const& job = params.job;
  int half;
  int const token = params.units_each.divmod(half, blockIdx.x);
  int const rows[] = {2 * half, 2 * half + 1}, top_k = job.routing.top_k;
  int const count = top_k * params.inner_strips.divisor;
  release_following_kernel();

  // Lane j has the token's j-th expert and its weight.
  int const own_pair = token * top_k + threadIdx.x;
  int const own_expert = threadIdx.x < top_k ? expert_of(job.routing, own_pair) : -1;
  float own_weight[1], sums[2] = {};
  gather(job.routing.weights, 1.0f, own_weight,
         [&](int) { return own_expert >= 0 ? own_pair : -1; });
  if (own_expert >= 0 && threadIdx.y == 0) {
    load_biases(sums, job.down.bias, own_expert, rows);
    sums[0] *= own_weight[0], sums[1] *= own_weight[0];
  }

  for (int first = threadIdx.y * kWarpStrips + threadIdx.x; first - int(threadIdx.x) < count;
       first += blockDim.y * kWarpStrips) {
    WeightStrips strips[kStripsAtOnce];
    int slots[kStripsAtOnce], columns[kStripsAtOnce], experts[kStripsAtOnce];
#pragma unroll
    for (int i = 0; i < kStripsAtOnce; ++i) {
      slots[i] = params.inner_strips.divmod(columns[i], first + i * kWarpThreads);
      experts[i] = __shfl_sync(~0u, own_expert, slots[i]);
      if (slots[i] >= top_k) experts[i] = -1;
      strips[i].load(job.down, experts[i], rows, columns[i] * kStripWidth);
    }
    wait_for_preceding_kernel();
#pragma unroll
    for (int i = 0; i < kStripsAtOnce; ++i) {
      float const weight = __shfl_sync(~0u, own_weight[0], slots[i]);
      if (experts[i] < 0) continue;
      strips[i].add_to<__nv_bfloat16>(sums, job.inner, token * top_k + slots[i],
                                      columns[i] * kStripWidth, weight);
    }
  }

  __shared__ float parts[kDirectWarps][2];
  float const even = sum_of_warp(sums[0]), odd = sum_of_warp(sums[1]);
  if (threadIdx.x < 2) parts[threadIdx.y][threadIdx.x] = threadIdx.x == 0 ? even : odd;
  __syncthreads();
  if (threadIdx.y != 0 || threadIdx.x >= 2) return;
  float total = 0.0f;
  for (int warp = 0; warp < blockDim.y; ++warp) total += parts[warp][threadIdx.x];
  static_cast<Element*>(job.out.data)[token * job.out.pitch + 2 * half + threadIdx.x] =
      static_cast<Element>(total);
}

// Both widths are multiples of a strip, the rows of x are aligned, and top_k is at most a warp.
inline Error launch_direct(Direct const& job, Queue queue) {
  int const strips = job.inner.columns / kStripWidth, halves = job.x.columns / 2;
  int64_t const values = int64_t(job.inner.rows) * job.inner.columns;
  int const warps =
      std::min(cutlass::ceil_div(job.routing.top_k * strips, kWarpStrips), kDirectWarps);
  return with_element(job.x.type, [&](auto element) {
    using Element = decltype(element);
    FP8GEMM_TRY(queue.launch(direct_gate_up<Element>, {job, job.inner.columns, strips},
                             (values + kDirectWarps - 1) / kDirectWarps,
                             dim3(kWarpThreads, kDirectWarps)));
    return queue.launch(direct_down<Element>, {job, halves, strips}, int64_t(job.x.rows) * halves,
                        dim3(kWarpThreads, warps));
  });
}

using DirectStep = SimpleStep<Direct, launch_direct>;

}  // namespace fp8gemm::experts
