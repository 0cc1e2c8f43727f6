// The one launch before a requantizing product. Its first blocks find each channel's largest
// microscale. Each of the others rounds a token to e4m3, in the order of the mainloop's weights.
//
// A copy that a layer kept could go stale. A loader of the product is too slow to find them, since
// each of its loads waits behind all the stages that are on their way.
#pragma once

#include "gemm/persistent/dequantizing/token_order.cuh"
#include "quantize/vector.cuh"

namespace fp8gemm::persistent {

// The workspace.
struct Rounded {
  uint8_t* tokens;
  float* token_scales;
  uint8_t* exponents;  // Each channel's largest. A batch has whole bands, or rows of atoms.

  CUTLASS_HOST_DEVICE static int64_t row_bytes(Gemm const& gemm) {
    return divide_up(gemm.k, kBlockK) * kBlockK;
  }

  CUTLASS_HOST_DEVICE Rounded(Gemm const& gemm, void const* workspace) {
    uintptr_t const first = reinterpret_cast<uintptr_t>(workspace);
    uintptr_t const scales = first + gemm.b.rows * row_bytes(gemm);
    tokens = reinterpret_cast<uint8_t*>(first);
    token_scales = reinterpret_cast<float*>(scales);
    exponents = reinterpret_cast<uint8_t*>(scales + gemm.b.rows * sizeof(float));
  }
};

struct Rounding {
  static constexpr int kMostThreads = 256;

  Gemm gemm;  // As it was given, but oriented.
  Rounded out;
  int bands;  // Of one batch.
};

// A lane's 16 bytes of an atom hold four scales of each of four rows.
CUTLASS_DEVICE void scan_band(Rounding const& job, int batch, int band) {
  constexpr int kRows = kAtomRows / kWarpThreads, kAtOnce = 4;
  using Words = cutlass::AlignedArray<uint32_t, kRows>;
  __shared__ uint32_t largest[kAtomRows];
  View const& scales = job.gemm.a.block_scale;
  int const atoms = atoms_across(job.gemm.k, kRunValues),
            columns = divide_up<int>(job.gemm.k, kRunValues);
  auto const* const words = reinterpret_cast<Words const*>(
      static_cast<uint8_t const*>(scales.data) + batch * scales.batch_stride +
      microscale_offset(band * kAtomRows + lane_index(), 0, atoms));
  for (int row = threadIdx.x; row < kAtomRows; row += blockDim.x) largest[row] = 0;
  sync_block();
  uint32_t halves[kRows] =
      {};  // There is no maximum of bytes, but an upper one decides that of halves.
  int const warps = blockDim.x / kWarpThreads;
  for (int first = threadIdx.x / kWarpThreads; first < atoms; first += kAtOnce * warps) {
    auto const atom = [&](int j) { return min(first + j * warps, atoms - 1); };
    Words loaded[kAtOnce];
#pragma unroll
    for (int j = 0; j < kAtOnce; ++j) loaded[j] = words[atom(j) * kWarpThreads];
#pragma unroll
    for (int j = 0; j < kAtOnce * kRows; ++j) {
      uint32_t const four = ptx::low_bits(loaded[j / kRows][j % kRows],
                                          8 * (columns - atom(j / kRows) * kAtomColumns));
      halves[j % kRows] = __vimax3_u16x2(halves[j % kRows], four, four << 8);
    }
  }
#pragma unroll
  for (int i = 0; i < kRows; ++i) {
    atomicMax(largest + i * kWarpThreads + lane_index(),
              max(halves[i] >> 24, halves[i] >> 8 & 0xFF));
  }
  sync_block();
  for (int row = threadIdx.x; row < kAtomRows; row += blockDim.x) {
    job.out.exponents[int64_t(blockIdx.x) * kAtomRows + row] = largest[row];
  }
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
  for (int step = threadIdx.x; step < steps; step += blockDim.x) {
    load(runs, step);
#pragma unroll
    for (int run = 0; run < kRuns; ++run) largest = max(largest, runs[run].largest());
  }
  float const amax =
      larger_magnitude(kSmallestAmax, __uint_as_float(quantize::largest_along_x(largest)));
  float const scale = quantize::rounded_up(amax * (1.0f / 448));
  for (int step = threadIdx.x; step < steps; step += blockDim.x) {
    if (steps > blockDim.x) load(runs, step);
    uint2 bits[kRuns];
#pragma unroll
    for (int run = 0; run < kRuns; ++run) {
      bits[run] = quantize::to_fp8(quantize::Format::kE4m3, 1.0f / scale,
                                   [&](int i) { return runs[run][i]; });
    }
    uint4* const chunks =
        reinterpret_cast<uint4*>(job.out.tokens) + 2 * (int64_t(row) * steps + step);
    chunks[0] = {bits[0].x, bits[1].x, bits[2].x, bits[3].x};
    chunks[1] = {bits[0].y, bits[1].y, bits[2].y, bits[3].y};
  }
  auto const* const global = static_cast<float const*>(job.gemm.b.scale.data);
  if (threadIdx.x == 0) job.out.token_scales[row] = global != nullptr ? scale * *global : scale;
}

// An unused expert's scales are not read either.
CUTLASS_DEVICE bool may_have_rows(Gemm const& gemm, int batch) {
  int32_t const* const ends = gemm.groups;
  return ends == nullptr || ends[batch] > (batch != 0 ? ends[batch - 1] : 0);
}

__global__ void __launch_bounds__(Rounding::kMostThreads)
    prepare_rounding(__grid_constant__ Rounding const job) {
  int const row = int(blockIdx.x) - job.bands * int(job.gemm.batches);
  wait_for_preceding_kernel();
  release_following_kernel();
  if (row < 0) {
    int const batch = blockIdx.x / job.bands;
    if (may_have_rows(job.gemm, batch)) scan_band(job, batch, blockIdx.x % job.bands);
  } else if (int const source = source_of_token(job.gemm, row); source >= 0) {
    round_token(job, row, source);
  }
}

template <class T>
struct RoundedTokens : PlainTokens<T> {
  static constexpr bool kGathers = T::kGrouping == Grouping::kM;

  static int64_t row_bytes(Gemm const& gemm) { return Rounded::row_bytes(gemm); }

  static int64_t use_workspace(Gemm& gemm, void* workspace) {
    Rounded const rounded(gemm, workspace);
    gemm.b.data = rounded.tokens;
    gemm.b.pitch = row_bytes(gemm);
    gemm.b.scale = {rounded.token_scales, DataType::kFloat32, 1, 0, 0};
    return rounded.exponents - rounded.tokens + gemm.batches * bands(gemm) * kAtomRows;
  }

  // Idle threads would keep other tokens off an SM.
  static Error prepare(Gemm const& gemm, void* workspace, Queue queue) {
    Rounding const job{gemm, {gemm, workspace}, bands(gemm)};
    int64_t const needed = divide_up(row_bytes(gemm), kRunValues * kWarpThreads) * kWarpThreads;
    int const threads =
        T::kGrouped ? std::min<int64_t>(needed, job.kMostThreads) : job.kMostThreads;
    return queue.launch(prepare_rounding, job, job.bands * gemm.batches + gemm.b.rows, threads);
  }

  CUTLASS_HOST_DEVICE static int bands(Gemm const& gemm) {
    return divide_up(T::kWeightSets * gemm.a.rows, kAtomRows);
  }
};

}  // namespace fp8gemm::persistent
