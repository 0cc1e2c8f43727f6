// The epilogue: adds up the warps' sums in a fixed order, then runs the chain and stores them.
#pragma once

#include <cutlass/numeric_conversion.h>

#include "common/barrier.cuh"
#include "common/view.cuh"
#include "common/warp.cuh"
#include "gemm/gemv/scheduler.cuh"
#include "gemm/gemv/traits.cuh"

namespace fp8gemm::gemv {

template <class T>
class Epilogue {
 public:
  // Fetches bias and scales, while the first stages are on their way.
  CUTLASS_DEVICE Epilogue(Gemm const& gemm, Tile const& tile) : gemm_(gemm), tile_(tile) {
    int64_t const row = tile_.row(index());
    gather(gemm_.bias, 0.0f, bias_, [&](int) { return row * T::bias_stride(gemm_); });
    auto const* const global_scale = static_cast<float const*>(gemm.a.scale.data);
    scale_ = epilogue::common_factor<T>(gemm) * T::WeightDecoder::kShortfall *
             (global_scale != nullptr ? *global_scale : 1.0f);
  }

  CUTLASS_DEVICE void run(typename T::Accumulators const& sums, typename T::WarpMemory* warps,
                          int warp) const {
    share(sums, warps[warp]);
    sync_block();
    if (index() >= tile_.places) return;
    int const tokens = min(int(gemm_.b.rows) - tile_.first_token, T::kTileN);
#pragma unroll
    for (int i = 0; i < T::kTileN; i += kThreads / kRowThreads) {
      int const token = i + threadIdx.x / kRowThreads;
      if (token >= tokens) break;
      float sum = 0.0f;
#pragma unroll
      for (int other = 0; other < kWarps; ++other) sum += warps[other].sums[token][index()];
      T::Epilogue::run_all(gemm_, Site{*this, token, sum});
      element_of(gemm_.out, token) = cutlass::NumericConverter<Element, float>()(sum);
    }
  }

 private:
  using Element = typename T::ElementOut;

  // A thread keeps to one row of the tile, so that it needs one bias.
  static constexpr int kRowThreads = T::kTileM <= 16 ? 16 : T::kTileM <= 32 ? 32 : 64;
  CUTLASS_DEVICE static int index() { return threadIdx.x % kRowThreads; }

  // One value at a time.
  struct Site {
    Epilogue const& owner;
    int token;
    float& value;

    template <class Function>
    CUTLASS_DEVICE void with_channel(Function function) {
      function(value, owner.scale_, owner.bias_[0]);
    }
    template <class Function>
    CUTLASS_DEVICE void with_addend(Function function) {
      function(value, static_cast<float>(owner.element_of(owner.gemm_.addend, token)));
    }
    template <class Function>
    CUTLASS_DEVICE void for_each(Function function) {
      function(value);
    }
  };

  CUTLASS_DEVICE static void share(typename T::Accumulators const& sums,
                                   typename T::WarpMemory& mine) {
#pragma unroll
    for (int i = 0; i < T::kRowGroups * T::kTokenGroups * 4; ++i) {
      int const rows = i / 4 / T::kTokenGroups, tokens = i / 4 % T::kTokenGroups;
      mine.sums[tokens * kMmaTokens + 2 * (lane_index() % 4) + i % 2]
               [rows * kMmaRows + lane_index() / 4 + 8 * (i / 2 % 2)] = sums[rows][tokens][i % 4];
    }
  }

  CUTLASS_DEVICE Element& element_of(Output const& matrix, int token) const {
    return static_cast<Element*>(
        matrix.data)[(tile_.first_token + token) * matrix.column_stride + tile_.row(index())];
  }

  Gemm const& gemm_;
  Tile const& tile_;
  float bias_[1], scale_;
};

}  // namespace fp8gemm::gemv
