// The loaders of the vectors that the epilogue needs. Each is one warp.
#pragma once

#include "common/dependent_launch.cuh"
#include "common/view.cuh"
#include "gemm/persistent/addend.cuh"
#include "scheduler/groups.cuh"

namespace fp8gemm::persistent {

// A warp's copy, in registers, of a vector along the tile's M or N axis.
template <int kLength, bool kAlongM>
struct WarpVector {
  static constexpr int kPerLane = (kLength + kWarpThreads - 1) / kWarpThreads;
  float values[kPerLane];

  CUTLASS_DEVICE WarpVector(View const& view, int64_t stride, float absent, Tile const& tile) {
    int const first = (kAlongM ? tile.m : tile.n) + lane_index();
    int const end = kAlongM ? tile.m_end : tile.n_end;
    int64_t const offset = tile.batch * view.batch_stride + first * stride;
    gather(view, absent, values, [&](int i) {
      return first + i * kWarpThreads < end ? offset + i * kWarpThreads * stride : -1;
    });
  }

  template <class Store>
  CUTLASS_DEVICE void for_each(Store store) const {
#pragma unroll
    for (int i = 0; i < kPerLane; ++i) {
      int const index = i * kWarpThreads + lane_index();
      if (index < kLength) store(index, values[i]);
    }
  }
};

// Calls fill(tile, acquire) for every tile, where acquire() waits for that tile's Vectors. Fetching
// before that call puts the latency of global memory behind the previous tile.
template <class T, class Fill>
CUTLASS_DEVICE void fill_vectors(Shared<T> shared, TileWalk<T> walk, Fill fill) {
  Control<T>& control = shared.control();
  wait_for_preceding_kernel();
  for (Cursor cursor; walk.on_tile; walk.advance(), cursor.advance(T::kTeams)) {
    fill(walk.tile, [&]() -> Vectors<T>& {
      control.vectors_empty[cursor.slot].wait(cursor.phase ^ 1);
      return control.vectors[cursor.slot];
    });
    control.vectors_full[cursor.slot].arrive();
  }
}

// They join the scales and the bias, and so cost the math warps nothing.
template <class T>
CUTLASS_DEVICE void apply_factors(Gemm const& gemm, Tile const& tile, Vectors<T>& vectors) {
  View const& view = gemm.channel_factors;
  WarpVector<Vectors<T>::kChannels, T::kTransposed> const factors(view, view.column_stride, 1.0f,
                                                                  tile);
  factors.for_each([&](int i, float factor) {
    auto& pair = vectors.channels[0][i / 2];
    pair.scales[i % 2] *= factor, pair.biases[i % 2] *= factor;
  });
}

template <class T>
CUTLASS_DEVICE void load_channel_vectors(Params const& params, Shared<T> shared, TileWalk<T> walk) {
  using Vector = WarpVector<Vectors<T>::kChannels, T::kTransposed>;
  Gemm const& gemm = params.gemm;
  fill_vectors(shared, walk, [&](Tile const& tile, auto acquire) {
#pragma unroll
    for (int set = 0; set < T::kWeightSets; ++set) {
      View const &scale = T::weights(gemm, set).scale, &bias = T::bias(gemm, set);
      Vector const scales(scale, scale.row_stride, 1.0f, tile);
      Vector const biases(bias, set == 0 ? T::bias_stride(gemm) : bias.column_stride, 0.0f, tile);
      float const factor =
          is_off_step<T>(gemm, tile.batch) ? NAN : epilogue::common_factor<T>(gemm) * T::kShortfall;
      Vectors<T>& vectors = acquire();
      auto& channels = vectors.channels[set];
      if (set == 0 && lane_index() == 0) vectors.tile = tile;
      scales.for_each([&](int i, float value) { channels[i / 2].scales[i % 2] = factor * value; });
      biases.for_each([&](int i, float value) { channels[i / 2].biases[i % 2] = value; });
    }
    if constexpr (T::kAddsMatrix) {
      if (gemm.channel_factors.data != nullptr) apply_factors(gemm, tile, acquire());
      if (gemm.beta != 0.0f) prefetch_addend<T>(gemm.addend, tile);
    }
  });
}

template <class T>
struct TokenScaleLoader {
  CUTLASS_DEVICE static void run(Params const& params, Shared<T> shared, TileWalk<T> walk) {
    using Vector = WarpVector<Vectors<T>::kTokens, !T::kTransposed>;
    View const& scale = T::tokens(params.gemm).scale;
    fill_vectors(shared, walk, [&](Tile const& tile, auto acquire) {
      Vector const scales(scale, scale.row_stride, 1.0f, tile);
      auto& token_scales = acquire().token_scales;
      scales.for_each([&](int i, float value) { token_scales[i] = value; });
    });
  }
};

}  // namespace fp8gemm::persistent
