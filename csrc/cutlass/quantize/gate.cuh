// The activation of an MLP that is being trained, and its gradient, each inside a quantiser. Its
// inputs are kept for the backward pass in FP8.
#pragma once

#include "epilogue/activation.cuh"
#include "quantize/both_ways.cuh"

namespace fp8gemm::quantize {

// The arguments, under the rules of common/abi.h. All wide inputs are bf16, and have whole,
// aligned segments.
struct GateJob {
  BothWays out;
  Job gate, up;          // Their wide values, and their copies in FP8. Without `up`, it is 1.
  float const* factors;  // If not null, one for each row of the gated values.
  Activation activation;

  __device__ __forceinline__ bool has_up() const { return up.data != nullptr; }
};

struct GateGradientJob {
  // Its copies are read. The wide input of `gate` is the gradient of the gated values, and `out`
  // gets those of gate and up, side by side.
  GateJob forward;
  float* of_factors;  // If not null, their gradient in parts: a row for every 128 columns.
};

using WideSquare = Square<__nv_bfloat16>;

using WideRow = Vector<__nv_bfloat16>;

// `pair_at(j)` gives columns j and j + 1.
template <class PairAt>
__device__ __forceinline__ WideRow row_of(PairAt pair_at) {
  WideRow row;
#pragma unroll
  for (int j = 0; j < kWidth; j += 2) {
    reinterpret_cast<__nv_bfloat162*>(row.words)[j / 2] = __float22bfloat162_rn(pair_at(j));
  }
  return row;
}

// Each thread's patch, where a loop can index its rows. Unrolled over registers, the gates would
// not fit the instruction cache.
class Shelf {
 public:
  __device__ __forceinline__ WideRow& operator[](int i) { return rows_[i][threadIdx.x]; }

  __device__ __forceinline__ void put(WideSquare& patch) {
#pragma unroll
    for (int i = 0; i < kWidth; ++i) (*this)[i] = patch[i];
  }

  __device__ __forceinline__ void take(WideSquare& patch) {
#pragma unroll
    for (int i = 0; i < kWidth; ++i) patch[i] = (*this)[i];
  }

 private:
  WideRow rows_[kWidth][kTileThreads];
};

// The columns take the first shelf's place, once every thread has emptied it.
union GateStorage {
  Shelf shelves[2];
  Columns columns;
};
static_assert(sizeof(Columns) <= sizeof(Shelf));

// Where an SM has shared memory for only one of those, sparing registers gains nothing.
#if __CUDA_ARCH__ == 890 || __CUDA_ARCH__ >= 1200
constexpr int kGateBlocksPerSm = 1;
#elif __CUDA_ARCH__ >= 1000
constexpr int kGateBlocksPerSm = 2;  // Three would spill there.
#else
constexpr int kGateBlocksPerSm = 3;
#endif

__device__ __forceinline__ GateStorage& gate_storage() {
  extern __shared__ uint4 words[];
  return *reinterpret_cast<GateStorage*>(words);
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

// A patch of the copies of gate and up. A row has eight bytes of each.
class StoredHalves {
 public:
  __device__ __forceinline__ StoredHalves(GateJob const& job, WideSquare const& place)
      : gate_scales_(scales_of(job.gate, place)), up_scales_(scales_of(job.up, place)) {}

  __device__ __forceinline__ static void load(GateJob const& job, WideSquare& patch) {
    auto const fetch = [&](Job const& half, int i) {
      auto const* const place = half.data + patch.row * half.pitch + patch.column + i * half.pitch;
      return i < patch.rows_inside(job.gate) ? *reinterpret_cast<uint2 const*>(place) : uint2{};
    };
    constexpr uint2 kOnes{0x38383838, 0x38383838};
#pragma unroll
    for (int i = 0; i < kWidth; ++i) {
      uint2 const gate = fetch(job.gate, i), up = job.has_up() ? fetch(job.up, i) : kOnes;
      patch[i] = {{{gate.x, gate.y, up.x, up.y}}};
    }
  }

  // A function of j that gives columns j and j + 1 of row i: the gate's two, then the other two.
  __device__ __forceinline__ auto pairs_of(WideRow row, int i) const {
    return [row, gate_scale = gate_scales_[i], up_scale = up_scales_[i]](int j) {
      auto const widened = [&](int at) -> float2 {
        auto const pair = reinterpret_cast<__nv_fp8x2_storage_t const*>(row.words)[at / 2];
        return __half22float2(__nv_cvt_fp8x2_to_halfraw2(pair, __NV_E4M3));
      };
      float2 const gate = widened(j), up = widened(kWidth + j);
      return float4{gate.x * gate_scale, gate.y * gate_scale, up.x * up_scale, up.y * up_scale};
    };
  }

 private:
  __device__ __forceinline__ static ByRow scales_of(Job const& half, WideSquare const& place) {
    Scaling const& scaling = half.scaling;
    return {scaling.scale + place.column / kScaleBlock * scaling.scale_pitch, half.rows, place};
  }

  ByRow gate_scales_, up_scales_;
};

__global__ void __launch_bounds__(kTileThreads, kGateBlocksPerSm)
    apply_gate(__grid_constant__ GateJob const job) {
  Shelf &gates = gate_storage().shelves[0], &ups = gate_storage().shelves[1];
  WideSquare patch(job.gate, blockIdx.x), up = patch;
  join_chain();
  if (!is_wanted(job.out, patch)) return;
  if (job.has_up()) up.load_whole(job.up);
  patch.load_whole(job.gate);
  ByRow const factors(job.factors, job.gate.rows, patch);
  if (job.has_up()) ups.put(up);
  gates.put(patch);
  store_segments(job.gate, Format::kE4m3, patch);
  if (job.has_up()) {
    ups.take(patch);
    store_segments(job.up, Format::kE4m3, patch);
  }
  constexpr WideRow kOnes{{{0x3F803F80, 0x3F803F80, 0x3F803F80, 0x3F803F80}}};
  epilogue::with_gate(job.activation, [&](auto function) {
#pragma unroll 2
    for (int i = 0; i < kWidth; ++i) {
      WideRow const gate = gates[i], up = job.has_up() ? ups[i] : kOnes;
      float const factor = factors[i];
      auto const value = [&](int j) { return function(gate[j], up[j]) * factor; };
      gates[i] = row_of([&](int j) { return float2{value(j), value(j + 1)}; });
    }
  });
  gates.take(patch);
  sync_block();
  store_with_block(job.out, patch, gate_storage().columns);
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

__global__ void __launch_bounds__(kTileThreads, kGateBlocksPerSm)
    differentiate_gate(__grid_constant__ GateGradientJob const job) {
  Shelf* const shelves = gate_storage().shelves;
  GateJob const& forward = job.forward;
  WideSquare patch(forward.gate, blockIdx.x), copies = patch;
  join_chain();
  if (!is_wanted(forward.out, patch)) return;
  patch.load_whole(forward.gate);
  StoredHalves::load(forward, copies);
  StoredHalves const halves(forward, patch);
  ByRow const factors(forward.factors, forward.gate.rows, patch);
  shelves[0].put(patch);
  shelves[1].put(copies);
  epilogue::with_activation(forward.activation, [&](auto kind) {
#pragma unroll 1
    for (int i = 0; i < kWidth; ++i) {
      WideRow const given = shelves[0][i];
      auto const pairs = halves.pairs_of(shelves[1][i], i);
      float const factor = factors[i];
      float of_factor = 0.0f, of_up[kWidth];
      auto const of_gate = [&](int j, float gate, float up) {
        epilogue::Sloped const first = kind.sloped_gate(gate), second = kind.sloped_up(up);
        of_factor = fmaf(given[j] * first.value, second.value, of_factor);
        of_up[j] = given[j] * factor * first.value * second.slope;
        return given[j] * factor * first.slope * second.value;
      };
      shelves[0][i] = row_of([&](int j) {
        float4 const both = pairs(j);
        return float2{of_gate(j, both.x, both.z), of_gate(j + 1, both.y, both.w)};
      });
      shelves[1][i] = row_of([&](int j) { return float2{of_up[j], of_up[j + 1]}; });
      if (job.of_factors != nullptr) {
        store_row_sum(job.of_factors, forward.gate.rows, patch, i, of_factor);
      }
    }
  });
#pragma unroll 1
  for (int half = 0; half <= forward.has_up(); ++half, patch.column += forward.gate.columns) {
    shelves[half].take(patch);
    sync_block();
    store_with_segments(forward.out, patch, gate_storage().columns);
  }
}

template <class Arguments>
Error launch_with_shelves(void (*kernel)(Arguments), Arguments const& arguments, Job const& job,
                          Queue queue) {
  FP8GEMM_TRY(describe(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize,
                                            sizeof(GateStorage))));
  return launch_tiles<WideSquare>(kernel, arguments, job, queue, sizeof(GateStorage));
}

inline Error launch_gate(GateJob const& job, Queue queue) {
  return launch_with_shelves(apply_gate, job, job.gate, queue);
}

inline Error launch_gate_gradient(GateGradientJob const& job, Queue queue) {
  return launch_with_shelves(differentiate_gate, job, job.forward.gate, queue);
}

using GateStep = SimpleStep<GateJob, launch_gate>;
using GateGradientStep = SimpleStep<GateGradientJob, launch_gate_gradient>;

}  // namespace fp8gemm::quantize
