// The loaders of block scales, and of the vectors that the epilogue needs. Each is one warp.
#pragma once

#include "common/dependent_launch.cuh"
#include "common/ptx.cuh"
#include "common/view.cuh"
#include "formats/decoder.cuh"
#include "gemm/persistent/pipeline.cuh"

namespace fp8gemm::sm90::native {

// Copies one operand's scales for a tile, K block by K block, in whatever strides they have. This
// warp shares a scheduler with math warps, so every instruction per block counts.
template <class Runs>
class BlockScaleSource {
 public:
  CUTLASS_DEVICE BlockScaleSource(View const& view, Tile const& tile, int first_row, int end_row)
      : view_(view) {
    int const row = first_row + lane_index() * Runs::kRunRows;
    rows_left_ = min(end_row, first_row + Runs::kCount * Runs::kRunRows) - row;
    next_ = static_cast<float const*>(view.data) + tile.batch * view.batch_stride +
            row / Runs::kBlockRows * view.row_stride + tile.k_begin * view.column_stride;
  }

  // `target` is where this lane's first scale goes. Rows outside the operand keep stale scales;
  // their results are never stored.
  CUTLASS_DEVICE void copy_next(uint32_t target) {
    static_assert(Runs::kCount <= kWarpThreads || Runs::kBlockRows == 1);
    if (Runs::kCount <= kWarpThreads || view_.row_stride == 1) {
#pragma unroll
      for (int i = 0; i < Runs::kCount; i += kWarpThreads) {
        if (i < rows_left_) ptx::copy_word_async(target + i * sizeof(float), next_ + i);
      }
    } else {
      float const* source = next_;
#pragma unroll 1
      for (int i = 0; i < rows_left_;
           i += kWarpThreads, source += kWarpThreads * view_.row_stride) {
        ptx::copy_word_async(target + i * sizeof(float), source);
      }
    }
    next_ += view_.column_stride;
  }

 private:
  View const& view_;
  float const* next_;
  int rows_left_;
};

template <class T>
CUTLASS_DEVICE void load_block_scales(Params const& params, Shared<T> shared, TileWalk<T> walk) {
  Control<T>& control = shared.control();
  StageScales<T> const& first = shared.scales(0);
  uint32_t const target_a = ptx::shared_address(first.a + first.place_in_a(lane_index()));
  uint32_t const target_b = ptx::shared_address(first.b + first.place_in_b(lane_index()));
  for (Cursor cursor; walk.on_tile; walk.advance()) {
    Tile const& tile = walk.tile;
    BlockScaleSource<typename T::RunsA> a(params.gemm.a.scale, tile, tile.m, tile.m_end);
    BlockScaleSource<typename T::RunsB> b(params.gemm.b.scale, tile, tile.n, tile.n_end);
    wait_for_preceding_kernel();
#pragma unroll 1
    for (int k = tile.k_begin; k < tile.k_end; ++k) {
      control.stage_empty[cursor.slot].wait(cursor.phase ^ 1);
      a.copy_next(target_a + cursor.slot * sizeof(StageScales<T>));
      b.copy_next(target_b + cursor.slot * sizeof(StageScales<T>));
      cutlass::arch::cpasync_barrier_arrive_noinc(
          reinterpret_cast<uint64_t*>(&control.stage_full[cursor.slot]));
      cursor.advance(params.shared.stages);
    }
  }
  asm volatile("cp.async.wait_all;" ::: "memory");
}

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

// What all sums are multiplied by.
template <class T>
CUTLASS_DEVICE float common_factor(Gemm const& gemm) {
  if constexpr (!T::kMicroscaled) {
    return gemm.alpha;
  } else {
    auto const* const global_scale = static_cast<float const*>(T::tokens(gemm).scale.data);
    return gemm.alpha * (global_scale ? *global_scale : 1.0f) *
           Decoder<typename T::ElementA, T::kMicroBlock>::kShortfall *
           Decoder<typename T::ElementB, T::kMicroBlock>::kShortfall;
  }
}

template <class T>
CUTLASS_DEVICE void load_channel_vectors(Params const& params, Shared<T> shared, TileWalk<T> walk) {
  using Vector = WarpVector<Vectors<T>::kChannels, T::kTransposed>;
  Gemm const& gemm = params.gemm;
  View const scale = T::kBlockScaled ? View{} : T::channels(gemm).scale;
  fill_vectors(shared, walk, [&](Tile const& tile, auto acquire) {
    Vector const scales(scale, scale.row_stride, 1.0f, tile);
    Vector const biases(gemm.bias, T::bias_stride(gemm), 0.0f, tile);
    float const factor = common_factor<T>(gemm);
    Vectors<T>& vectors = acquire();
    auto& channels = vectors.channels;
    if (lane_index() == 0) vectors.tile = tile;
    scales.for_each([&](int i, float value) { channels[i / 2].scales[i % 2] = factor * value; });
    biases.for_each([&](int i, float value) { channels[i / 2].biases[i % 2] = value; });
  });
}

template <class T>
CUTLASS_DEVICE void load_token_scales(Params const& params, Shared<T> shared, TileWalk<T> walk) {
  using Vector = WarpVector<Vectors<T>::kTokens, !T::kTransposed>;
  View const& scale = T::tokens(params.gemm).scale;
  fill_vectors(shared, walk, [&](Tile const& tile, auto acquire) {
    Vector const scales(scale, scale.row_stride, 1.0f, tile);
    auto& token_scales = acquire().token_scales;
    scales.for_each([&](int i, float value) { token_scales[i] = value; });
  });
}

}  // namespace fp8gemm::sm90::native
