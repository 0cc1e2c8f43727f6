// The gate of an MLP that is being trained, and its gradient, each inside a quantiser. The gate's
// inputs are kept for the backward pass in FP8.
#pragma once

#include "epilogue/slopes.cuh"
#include "quantize/both_ways.cuh"

namespace fp8gemm::quantize {

// The arguments, under the rules of common/abi.h. All wide inputs are bf16, and have whole,
// aligned segments.
struct GateJob {
  BothWays out;
  Job gate, up;          // Their wide values, and their copies in FP8.
  float const* factors;  // If not null, one for each row of the gated values.
  Activation activation;
};

struct GateGradientJob {
  // Its copies are read. The wide input of `gate` is the gradient of the gated values, and `out`
  // gets those of gate and up, side by side.
  GateJob forward;
  float* of_factors;  // If not null, their gradient in parts: a row for every 128 columns.
};

using WideSquare = Square<__nv_bfloat16>;

template <class Visit>
__device__ __forceinline__ void for_each_pair(Visit visit) {
#pragma unroll
  for (int j = 0; j < kWidth; j += 2) visit(j);
}

// A value for each of a patch's rows. The threads across a tile hold one each.
class ByRow {
 public:
  __device__ __forceinline__ ByRow(float const* values, int rows, WideSquare const& patch)
      : own_(values != nullptr && patch.own_row() < rows ? values[patch.own_row()] : 1.0f) {}

  __device__ __forceinline__ float operator[](int i) const {
    return __shfl_sync(~0u, own_, i, kPatchesAcross);
  }

 private:
  float own_;
};

// A patch of what store_segments wrote.
class StoredSquare {
 public:
  __device__ __forceinline__ StoredSquare(Job const& job, WideSquare const& place)
      : scales_(job.scaling.scale + place.column / kScaleBlock * job.scaling.scale_pitch, job.rows,
                place) {
#pragma unroll
    for (int i = 0; i < kWidth; ++i) {
      bits_[i] = {};
      if (place.row + i >= job.rows) continue;
      bits_[i] =
          *reinterpret_cast<uint2 const*>(job.data + (place.row + i) * job.pitch + place.column);
    }
  }

  // A function of j that gives columns j and j + 1 of row i.
  __device__ __forceinline__ auto pairs_of(int i) const {
    return [bits = bits_[i], scale = scales_[i]](int j) {
      auto const pair = __nv_fp8x2_storage_t((j < 4 ? bits.x : bits.y) >> j % 4 * 8);
      float2 const values = __half22float2(__nv_cvt_fp8x2_to_halfraw2(pair, __NV_E4M3));
      return float2{values.x * scale, values.y * scale};
    };
  }

 private:
  uint2 bits_[kWidth];
  ByRow scales_;
};

__global__ void __launch_bounds__(kTileThreads, 2) apply_gate(__grid_constant__ GateJob const job) {
  __shared__ Columns columns;
  WideSquare gate(job.gate, blockIdx.x), up = gate, gated = gate;
  join_chain();
  if (!is_wanted(job.out, gate)) return;
  gate.load_whole(job.gate, job.gate.rows);
  up.load_whole(job.up, job.up.rows);
  ByRow const factors(job.factors, job.gate.rows, gate);
  store_segments(job.gate, gate);
  store_segments(job.up, up);
  // The gate is chosen anew for each row, which keeps the compiler from interleaving all rows and
  // running out of registers.
#pragma unroll
  for (int i = 0; i < kWidth; ++i) {
    float const factor = factors[i];
    epilogue::with_gate(job.activation, [&](auto function) {
      auto value = [&](int j) {
        return function(gate.values_of(i)(j), up.values_of(i)(j)) * factor;
      };
      for_each_pair([&](int j) { gated.set_pair(i, j, value(j), value(j + 1)); });
    });
  }
  store_with_block(job.out, gated, columns);
}

// Adds up the threads across a tile, for the patch's row i.
__device__ __forceinline__ void store_row_sum(float* sums, int rows, WideSquare const& patch, int i,
                                              float own) {
#pragma unroll
  for (int distance = 1; distance < kPatchesAcross; distance *= 2) {
    own += __shfl_xor_sync(~0u, own, distance);
  }
  if (threadIdx.x % kPatchesAcross == 0 && patch.row + i < rows) {
    sums[int64_t(patch.column / kScaleBlock) * rows + patch.row + i] = own;
  }
}

__global__ void __launch_bounds__(kTileThreads, 2)
    differentiate_gate(__grid_constant__ GateGradientJob const job) {
  __shared__ Columns columns;
  GateJob const& forward = job.forward;
  WideSquare given(forward.gate, blockIdx.x), of_gate = given, of_up = given;
  of_up.column += forward.gate.columns;
  join_chain();
  if (!is_wanted(forward.out, given)) return;
  StoredSquare const gate(forward.gate, given), up(forward.up, given);
  given.load_whole(forward.gate, forward.gate.rows);
  ByRow const factors(forward.factors, forward.gate.rows, given);
#pragma unroll
  for (int i = 0; i < kWidth; ++i) {
    auto const gate_pair = gate.pairs_of(i), up_pair = up.pairs_of(i);
    float const factor = factors[i];
    float of_factor = 0.0f;
    epilogue::with_slopes(forward.activation, [&](auto first_factor, auto second_factor) {
      auto slopes = [&](float gate, float up, float gradient) {
        epilogue::Sloped const first = first_factor(gate), second = second_factor(up);
        of_factor = fmaf(gradient * first.value, second.value, of_factor);
        gradient *= factor;
        return float2{gradient * first.slope * second.value, gradient * first.value * second.slope};
      };
      for_each_pair([&](int j) {
        float2 const gates = gate_pair(j), ups = up_pair(j);
        float2 const even = slopes(gates.x, ups.x, given.values_of(i)(j));
        float2 const odd = slopes(gates.y, ups.y, given.values_of(i)(j + 1));
        of_gate.set_pair(i, j, even.x, odd.x);
        of_up.set_pair(i, j, even.y, odd.y);
      });
    });
    if (job.of_factors != nullptr)
      store_row_sum(job.of_factors, forward.gate.rows, given, i, of_factor);
  }
  store_with_segments(forward.out, of_gate, columns);
  store_with_segments(forward.out, of_up, columns);
}

inline Error launch_gate(GateJob const& job, Queue queue) {
  return launch_tiles<WideSquare>(apply_gate, job, job.gate, queue);
}

inline Error launch_gate_gradient(GateGradientJob const& job, Queue queue) {
  return launch_tiles<WideSquare>(differentiate_gate, job, job.forward.gate, queue);
}

using GateStep = SimpleStep<GateJob, launch_gate>;
using GateGradientStep = SimpleStep<GateGradientJob, launch_gate_gradient>;

}  // namespace fp8gemm::quantize
