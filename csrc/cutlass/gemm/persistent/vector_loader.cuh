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

// Calls fill(tile, acquire) and then(tile) for every tile, where acquire() waits for that tile's
// Vectors. Fetching before that call puts the latency of global memory behind the previous tile.
template <class T, class Fill, class Then>
CUTLASS_DEVICE void fill_vectors(Shared<T> shared, TileWalk<T> walk, Fill fill, Then then) {
  Control<T>& control = shared.control();
  wait_for_preceding_kernel();
  for (Cursor cursor; walk.on_tile; walk.advance(), cursor.advance(T::kTeams)) {
    fill(walk.tile, [&]() -> Vectors<T>& {
      control.vectors_empty[cursor.slot].wait(cursor.phase ^ 1);
      return control.vectors[cursor.slot];
    });
    control.vectors_full[cursor.slot].arrive();
    then(walk.tile);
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

// The scales that one set of weights comes with.
template <class T>
struct GivenChannelScales : WarpVector<T::kTransposed ? T::kResultsM : T::kTileN, T::kTransposed> {
  struct ForMainloop {};

  CUTLASS_DEVICE GivenChannelScales(Gemm const& gemm, Tile const& tile, int set)
      : GivenChannelScales::WarpVector(T::weights(gemm, set).scale,
                                       T::weights(gemm, set).scale.row_stride, 1.0f, tile) {}

  CUTLASS_DEVICE void publish(ForMainloop&) const {}
};

// All that the epilogue needs of one set of weights.
template <class T>
class ChannelVectors {
 public:
  CUTLASS_DEVICE ChannelVectors(Gemm const& gemm, Tile const& tile, int set)
      : scales_(gemm, tile, set),
        biases_(T::bias(gemm, set),
                set == 0 ? T::bias_stride(gemm) : gemm.gate.up_bias.column_stride, 0.0f, tile) {}

  CUTLASS_DEVICE void publish(Vectors<T>& vectors, int set, float factor) const {
    auto& channels = vectors.channels[set];
    scales_.for_each([&](int i, float value) { channels[i / 2].scales[i % 2] = factor * value; });
    biases_.for_each([&](int i, float value) { channels[i / 2].biases[i % 2] = value; });
    scales_.publish(vectors.for_mainloop[set]);
  }

 private:
  typename T::template ChannelScales<T> scales_;
  WarpVector<Vectors<T>::kChannels, T::kTransposed> biases_;
};

template <class T, class Then>
CUTLASS_DEVICE void load_channel_vectors(Params const& params, Shared<T> shared, TileWalk<T> walk,
                                         Then then) {
  Gemm const& gemm = params.gemm;
  auto const fill = [&](Tile const& tile, auto acquire) {
    ChannelVectors<T> const first(gemm, tile, 0);
    ChannelVectors<T> const second = T::kGated ? ChannelVectors<T>(gemm, tile, 1) : first;
    float const factor =
        is_off_step<T>(gemm, tile.batch) ? NAN : epilogue::common_factor<T>(gemm) * T::kShortfall;
    Vectors<T>& vectors = acquire();
    if (lane_index() == 0) vectors.tile = tile;
    first.publish(vectors, 0, factor);
    if constexpr (T::kGated) second.publish(vectors, 1, factor);
    if constexpr (T::kAddsMatrix) {
      if (gemm.channel_factors.data != nullptr) apply_factors(gemm, tile, vectors);
      if (gemm.beta != 0.0f) prefetch_addend<T>(gemm.addend, tile);
    }
  };
  fill_vectors(shared, walk, fill, then);
}

template <class T>
struct TokenScaleLoader {
  CUTLASS_DEVICE static void run(Params const& params, Shared<T> shared, TileWalk<T> walk) {
    using Vector = WarpVector<Vectors<T>::kTokens, !T::kTransposed>;
    View const& scale = T::tokens(params.gemm).scale;
    auto const fill = [&](Tile const& tile, auto acquire) {
      Vector const scales(scale, scale.row_stride, 1.0f, tile);
      auto& token_scales = acquire().token_scales;
      scales.for_each([&](int i, float value) { token_scales[i] = value; });
    };
    fill_vectors(shared, walk, fill, [](Tile const&) {});
  }
};

}  // namespace fp8gemm::persistent
