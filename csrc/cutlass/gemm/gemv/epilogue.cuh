// The epilogue: adds up the warps' sums in a fixed order, then scales and stores them.
#pragma once

#include <cutlass/numeric_conversion.h>

#include "common/view.cuh"
#include "common/warp.cuh"
#include "gemm/gemv/scheduler.cuh"
#include "gemm/gemv/traits.cuh"

namespace fp8gemm::sm90::streaming {

template <class T>
class Epilogue {
 public:
  // Fetches bias and scales, while the first stages are on their way.
  CUTLASS_DEVICE Epilogue(Gemm const& gemm, Tile const& tile) : gemm_(gemm), tile_(tile) {
    int64_t const row = tile_.row(index());
    gather(gemm_.bias, 0.0f, bias_, [&](int) { return row * T::bias_stride(gemm_); });
    factor_ = gemm.alpha * value_or_one(gemm.b.scale.data) * T::WeightDecoder::kShortfall *
              value_or_one(gemm.a.scale.data);
  }

  CUTLASS_DEVICE void run(typename T::Accumulators const& sums, typename T::WarpMemory* warps,
                          int warp) const {
    share(sums, warps[warp]);
    __syncthreads();
    if (index() >= tile_.places) return;
    int const tokens = min(int(gemm_.b.rows) - tile_.first_token, T::kTileN);
#pragma unroll
    for (int i = 0; i < T::kTileN; i += kThreads / kRowThreads) {
      int const token = i + threadIdx.x / kRowThreads;
      if (token >= tokens) break;
      float sum = 0.0f;
#pragma unroll
      for (int other = 0; other < kWarps; ++other) sum += warps[other].sums[token][index()];
      store(fmaf(sum, factor_, bias_[0]), token);
    }
  }

 private:
  using Element = typename T::ElementOut;

  // A thread keeps to one row of the tile, so that it needs one bias.
  static constexpr int kRowThreads = T::kTileM <= 16 ? 16 : T::kTileM <= 32 ? 32 : 64;
  CUTLASS_DEVICE static int index() { return threadIdx.x % kRowThreads; }

  CUTLASS_DEVICE static float value_or_one(void const* scale) {
    return scale != nullptr ? *static_cast<float const*>(scale) : 1.0f;
  }

  CUTLASS_DEVICE static void share(typename T::Accumulators const& sums,
                                   typename T::WarpMemory& mine) {
#pragma unroll
    for (int i = 0; i < T::kRowGroups * T::kTokenGroups * 4; ++i) {
      int const rows = i / 4 / T::kTokenGroups, tokens = i / 4 % T::kTokenGroups;
      mine.sums[tokens * kMmaTokens + 2 * (lane_index() % 4) + i % 2]
               [rows * kMmaRows + lane_index() / 4 + 8 * (i / 2 % 2)] = sums[rows][tokens][i % 4];
    }
  }

  CUTLASS_DEVICE void store(float value, int token) const {
    Element& out = static_cast<Element*>(
        gemm_.out.data)[(tile_.first_token + token) * gemm_.out.column_stride + tile_.row(index())];
    if (gemm_.beta != 0.0f) value = fmaf(gemm_.beta, static_cast<float>(out), value);
    if constexpr (sizeof(Element) == 1) value *= value_or_one(gemm_.result_scale);
    out = cutlass::NumericConverter<Element, float>()(value);
  }

  Gemm const& gemm_;
  Tile const& tile_;
  float bias_[1], factor_;
};

}  // namespace fp8gemm::sm90::streaming
