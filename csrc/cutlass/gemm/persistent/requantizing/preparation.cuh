// The one launch before a requantizing product. Its first blocks find each channel's largest
// microscale. Each of the others rounds a token to e4m3, in the order of the mainloop's weights.
#pragma once

#include "common/view.cuh"
#include "formats/e4m3_decoder.cuh"
#include "gemm/persistent/dequantizing/token_order.cuh"
#include "quantize/vector.cuh"

namespace fp8gemm::persistent {

struct Channel {
  float scale;
  uint32_t largest_exponent;
};

struct Rounding {
  static constexpr int kThreads = 256;

  Gemm gemm;  // As it was given, but oriented.
  uint8_t* tokens;
  Channel* channels;
  float* token_scales;
  int bands;  // Of one batch. A band is a row of atoms.
};

// A lane's 16 bytes of an atom hold four scales of each of four rows.
CUTLASS_DEVICE void describe_channels(Rounding const& job, int batch, int band) {
  constexpr int kRowsEach = kAtomRows / kWarpThreads;
  __shared__ uint32_t largest[kAtomRows];
  Operand const& weights = job.gemm.a;
  int const atoms = atoms_across(job.gemm.k, kRunValues);
  int const columns = divide_up<int>(job.gemm.k, kRunValues);
  auto const* const first = static_cast<uint8_t const*>(weights.block_scale.data) +
                            batch * weights.block_scale.batch_stride +
                            microscale_offset(band * kAtomRows + lane_index(), 0, atoms);
  if (threadIdx.x < kAtomRows) largest[threadIdx.x] = 0;
  __syncthreads();
  uint32_t own[kRowsEach] = {};
#pragma unroll 4
  for (int atom = threadIdx.x / kWarpThreads; atom < atoms; atom += job.kThreads / kWarpThreads) {
    auto const words = *reinterpret_cast<cutlass::AlignedArray<uint32_t, kRowsEach> const*>(
        first + int64_t(atom) * kAtomBytes);
#pragma unroll
    for (int i = 0; i < kRowsEach; ++i) {
      own[i] = __vmaxu4(own[i], ptx::low_bits(words[i], 8 * (columns - atom * kAtomColumns)));
    }
  }
#pragma unroll
  for (int i = 0; i < kRowsEach; ++i) {
    uint32_t const two = __vmaxu4(own[i], own[i] >> 16);
    atomicMax(largest + i * kWarpThreads + lane_index(), max(two & 0xFF, two >> 8 & 0xFF));
  }
  __syncthreads();
  int const row = band * kAtomRows + threadIdx.x;
  if (threadIdx.x >= kAtomRows || row >= weights.rows) return;
  float global[1];
  gather(weights.scale, 1.0f, global,
         [&](int) { return batch * weights.scale.batch_stride + row * weights.scale.row_stride; });
  uint32_t const exponent = largest[threadIdx.x];
  float const scale = ldexpf(global[0], int(exponent) - 127 - kE4m3Headroom);
  job.channels[batch * weights.rows + row] = {exponent == 0xFF ? NAN : scale, exponent};
}

// A thread takes the same word of a K block's four runs, which make one MMA step. Its scale is a
// power of two, so that no value is rounded that e4m3 could hold.
CUTLASS_DEVICE void round_token(Rounding const& job, int row, int source) {
  using Wide = quantize::Vector<__nv_bfloat16>;
  int const k = job.gemm.k, steps = divide_up<int>(k, kBlockK) * kRunWords;
  auto const load = [&](Wide(&runs)[kRuns], int step) {
    int const first = step / kRunWords * kBlockK + step % kRunWords * kWordValues;
    load_token(runs, job.gemm, source, [&](auto& loaded, uint8_t const* values) {
      quantize::load(loaded, reinterpret_cast<__nv_bfloat16 const*>(values) + first, 1, kRunValues,
                     [&](int run) { return k - first - run * kRunValues; });
    });
  };
  Wide runs[kRuns];
  quantize::Magnitude largest = 0;
  for (int step = threadIdx.x; step < steps; step += job.kThreads) {
    load(runs, step);
#pragma unroll
    for (int run = 0; run < kRuns; ++run) largest = max(largest, runs[run].largest());
  }
  float const amax =
      larger_magnitude(kSmallestAmax, __uint_as_float(quantize::largest_along_x(largest)));
  float const scale = quantize::rounded_up(amax * (1.0f / 448));
  for (int step = threadIdx.x; step < steps; step += job.kThreads) {
    if (steps > job.kThreads) load(runs, step);
    uint2 bits[kRuns];
#pragma unroll
    for (int run = 0; run < kRuns; ++run) {
      bits[run] = quantize::to_fp8(quantize::Format::kE4m3, 1.0f / scale,
                                   [&](int i) { return runs[run][i]; });
    }
    uint4* const chunks = reinterpret_cast<uint4*>(job.tokens) + 2 * (int64_t(row) * steps + step);
    chunks[0] = {bits[0].x, bits[1].x, bits[2].x, bits[3].x};
    chunks[1] = {bits[0].y, bits[1].y, bits[2].y, bits[3].y};
  }
  auto const* const global = static_cast<float const*>(job.gemm.b.scale.data);
  if (threadIdx.x == 0) job.token_scales[row] = global != nullptr ? scale * *global : scale;
}

// An unused expert's scales are not read either.
CUTLASS_DEVICE bool may_have_rows(Gemm const& gemm, int batch) {
  int32_t const* const ends = gemm.groups;
  return ends == nullptr || ends[batch] > (batch != 0 ? ends[batch - 1] : 0);
}

__global__ void __launch_bounds__(Rounding::kThreads)
    prepare_rounding(__grid_constant__ Rounding const job) {
  Gemm const& gemm = job.gemm;
  int const row = int(blockIdx.x) - job.bands * int(gemm.batches);
  wait_for_preceding_kernel();
  release_following_kernel();
  if (row < 0) {
    int const batch = blockIdx.x / job.bands;
    if (may_have_rows(gemm, batch)) describe_channels(job, batch, blockIdx.x % job.bands);
  } else if (int const source = source_of_token(gemm, row); source >= 0) {
    round_token(job, row, source);
  }
}

template <class T>
struct RoundedTokens : PlainTokens<T> {
  static constexpr bool kGathers = T::kGrouping == Grouping::kM;

  static int64_t row_bytes(Gemm const& gemm) { return divide_up(gemm.k, kBlockK) * kBlockK; }

  static int64_t use_workspace(Gemm& gemm, void* workspace) {
    constexpr int64_t kStride = sizeof(Channel) / sizeof(float);
    Rounding const job = lay_out(gemm, workspace);
    gemm.b.data = job.tokens;
    gemm.b.pitch = row_bytes(gemm);
    gemm.b.scale = {job.token_scales, DataType::kFloat32, 1, 0, 0};
    gemm.a.scale = {job.channels, DataType::kFloat32, kStride, 0, kStride * gemm.a.rows};
    return reinterpret_cast<uint8_t*>(job.token_scales + gemm.b.rows) - job.tokens;
  }

  static Error prepare(Gemm const& gemm, void* workspace, Queue queue) {
    Rounding const job = lay_out(gemm, workspace);
    return queue.launch(prepare_rounding, job, job.bands * gemm.batches + gemm.b.rows,
                        job.kThreads);
  }

 private:
  static Rounding lay_out(Gemm const& gemm, void* workspace) {
    uintptr_t const channels =
        reinterpret_cast<uintptr_t>(workspace) + gemm.b.rows * row_bytes(gemm);
    uintptr_t const token_scales = channels + gemm.batches * gemm.a.rows * sizeof(Channel);
    return {gemm, static_cast<uint8_t*>(workspace), reinterpret_cast<Channel*>(channels),
            reinterpret_cast<float*>(token_scales), divide_up<int>(gemm.a.rows, kAtomRows)};
  }
};

}  // namespace fp8gemm::persistent
