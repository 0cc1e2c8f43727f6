// The loader of tokens that lie in another order than the product's rows: see Gemm::token_rows.
//
// TMA cannot gather, so two warps copy the tokens, and all block scales with them. The warp that
// loads the epilogue's vectors passes each stage on to the tensor cores once those have landed.
#pragma once

#include "gemm/persistent/fp8/block_scales.cuh"
#include "gemm/persistent/vector_loader.cuh"

namespace fp8gemm::persistent {

// One warp's part of a tile's tokens and their scales. Eight lanes copy a row together, and the
// warps take turns every four rows, so that they share a short group evenly.
template <class T, int kPart>
class GatheredTile {
 public:
  // Where each row starts goes into shared memory, since a loader has too few registers. Padding
  // gets the first token; its results are never used.
  CUTLASS_DEVICE GatheredTile(Gemm const& gemm, Tile const& tile, Control<T>& control)
      : tokens_(gemm.a), count_(tile.m_end - tile.m), starts_(control.row_starts[kPart]) {
#pragma unroll
    for (int i = 0; i < kEach; ++i) {
      sources_[i] = own_row(i) < count_ ? max(gemm.token_rows[tile.m + own_row(i)], 0) : 0;
    }
    __syncwarp();
#pragma unroll
    for (int i = 0; i < kEach; ++i)
      starts_[i * kWarpThreads + lane_index()] = sources_[i] * tokens_.pitch;
    __syncwarp();
  }

  CUTLASS_DEVICE void copy(int block, Stage<T>& stage, typename T::StageScales& scales) const {
    using Run = cutlass::AlignedArray<uint32_t, 4>;
    unsigned const lane = lane_index();
    auto const* const values =
        static_cast<uint8_t const*>(tokens_.data) + block * kBlockK + lane % kRowLanes * 16;
    auto const* const runs = reinterpret_cast<Run const*>(starts_ + lane / kRowLanes * kCopies);
    uint32_t const first =
        ptx::shared_address(stage.a) + swizzled<kBlockK>((kPart * kWarpThreads + lane) * 16);
#pragma unroll
    for (int copied = 0; copied < kCopies && copied * kRowsAtOnce < count_; copied += 4) {
      Run const starts = runs[copied / 4];
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        ptx::copy_vector_async(first + (copied + i) * kRowsAtOnce * kBlockK, values + starts[i]);
      }
    }

    View const& view = tokens_.block_scale;
    auto const* const column = static_cast<float const*>(view.data) + block * view.column_stride;
#pragma unroll
    for (int i = 0; i < kEach; ++i) {
      ptx::copy_word_async(ptx::shared_address(scales.a + scales.place_in_a(own_row(i))),
                           column + sources_[i]);
    }
  }

 private:
  static constexpr int kThreads = kGatheringWarps * kWarpThreads;
  static constexpr int kRowLanes = kBlockK / 16, kRowsAtOnce = kThreads / kRowLanes;
  static constexpr int kCopies = T::kTileM / kRowsAtOnce, kEach = T::kTileM / kThreads;
  static_assert(kRowsAtOnce == 8, "The swizzle has to repeat with each copy.");

  // The rows that this lane looks up. Those that the same lanes copy lie together in `starts_`.
  CUTLASS_DEVICE int own_row(int i) const {
    unsigned const place = i * kWarpThreads + lane_index();
    return place % kCopies * kRowsAtOnce + kPart * kRowsAtOnce / kGatheringWarps + place / kCopies;
  }

  Operand const& tokens_;
  int count_;
  uint32_t* starts_;
  uint32_t sources_[kEach];
};

template <class T>
struct TokenGather {
  static_assert(T::kWeightSets == kGatheringWarps, "Each warp copies one set's scales.");

  template <int kPart>
  CUTLASS_DEVICE static void copy(Params const& params, Shared<T> shared, TileWalk<T> walk) {
    using Scales = typename T::StageScales;
    Gemm const& gemm = params.gemm;
    Control<T>& control = shared.control();
    wait_for_preceding_kernel();
    for (Cursor cursor; walk.on_tile; walk.advance()) {
      Tile const& tile = walk.tile;
      GatheredTile<T, kPart> const tokens(gemm, tile, control);
      BlockScaleSource<typename Scales::RunsB> weights(T::weights(gemm, kPart).block_scale, tile,
                                                       tile.n, tile.n_end);
#pragma unroll 1
      for (int block = tile.k_begin; block < tile.k_end; ++block) {
        Scales& scales = shared.scales(cursor.slot);
        control.stage_empty[cursor.slot].wait(cursor.phase ^ 1);
        tokens.copy(block, shared.stage(cursor.slot), scales);
        weights.copy_next(
            ptx::shared_address(scales.b[kPart].runs + scales.place_in_b(lane_index())));
        control.tokens_landed[cursor.slot].arrive_after_copies();
        control.stage_full[cursor.slot].arrive_after_copies();
        cursor.advance(params.shared.stages);
      }
    }
    asm volatile("cp.async.wait_all;" ::: "memory");
  }

  CUTLASS_DEVICE static void pass_on(Params const& params, Shared<T> shared, TileWalk<T> walk) {
    Control<T>& control = shared.control();
    Cursor cursor;
    load_channel_vectors(params, shared, walk, [&](Tile const& tile) {
#pragma unroll 1
      for (int block = tile.k_begin; block < tile.k_end; ++block) {
        control.tokens_landed[cursor.slot].wait(cursor.phase);
        release_to_async_proxy();
        __syncwarp();  // No lane may fall a lap behind.
        if (lane_index() == 0) control.stage_full[cursor.slot].arrive();
        cursor.advance(params.shared.stages);
      }
    });
  }
};

}  // namespace fp8gemm::persistent
