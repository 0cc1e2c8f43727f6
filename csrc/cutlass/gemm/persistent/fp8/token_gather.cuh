// The loader of tokens that lie in another order than the product's rows: see Gemm::token_rows.
//
// TMA cannot gather, so the warp that copies the scales copies the tokens too. The thread that
// would have driven TMA passes each stage on to the tensor cores once those copies have landed.
#pragma once

#include "gemm/persistent/fp8/block_scales.cuh"

namespace fp8gemm::persistent {

// One tile's tokens and their scales, K block by K block. Eight lanes copy a row together, and
// each of them knows one in eight of those rows.
template <class T>
class GatheredTile {
 public:
  CUTLASS_DEVICE GatheredTile(Gemm const& gemm, Tile const& tile) : tokens_(gemm.a) {
    int const count = min(tile.m_end - tile.m, kRows);
#pragma unroll
    for (int i = 0; i < kPerLane; ++i) {
      int const row = i * kWarpThreads + own_row();
      sources_[i] = row < count ? gemm.token_rows[tile.m + row] : -1;
    }
  }

  // Rows without a token keep what they held; their results are never used.
  CUTLASS_DEVICE void copy(int block, Stage<T>& stage, typename T::StageScales& scales) const {
    unsigned const chunk = lane_index() % kRowLanes * 16;
    auto const* const values = static_cast<uint8_t const*>(tokens_.data) + block * kBlockK + chunk;
    uint32_t const rows = ptx::shared_address(stage.a);
    uint32_t const first_two[] = {
        rows + swizzled<kBlockK>(lane_index() * 16),
        rows + swizzled<kBlockK>(lane_index() * 16 + kRowsAtOnce * kBlockK)};
#pragma unroll
    for (int step = 0; step < kRows / kRowsAtOnce; ++step) {
      int const source = __shfl_sync(~0u, sources_[step / kRowLanes], step % kRowLanes, kRowLanes);
      if (source < 0) continue;
      ptx::copy_vector_async(first_two[step % 2] + step / 2 * 2 * kRowsAtOnce * kBlockK,
                             values + uint32_t(source) * uint32_t(tokens_.pitch));
    }

    View const& view = tokens_.block_scale;
    auto const* const column = static_cast<float const*>(view.data) + block * view.column_stride;
    uint32_t const target = ptx::shared_address(scales.a + scales.place_in_a(own_row()));
#pragma unroll
    for (int i = 0; i < kPerLane; ++i) {
      if (sources_[i] < 0) continue;
      ptx::copy_word_async(target + i * kWarpThreads * sizeof(float), column + sources_[i]);
    }
  }

 private:
  static constexpr int kRows = T::kTileM;
  static constexpr int kPerLane = divide_up<int>(kRows, kWarpThreads);
  static constexpr int kRowLanes = kBlockK / 16, kRowsAtOnce = kWarpThreads / kRowLanes;

  CUTLASS_DEVICE static unsigned own_row() {
    unsigned const lane = lane_index();
    return lane % kRowLanes * kRowsAtOnce + lane / kRowLanes;
  }

  Operand const& tokens_;
  int sources_[kPerLane];
};

template <class T>
struct TokenGather {
  static_assert(T::kGated);

  CUTLASS_DEVICE static void copy(Params const& params, Shared<T> shared, TileWalk<T> walk) {
    using Scales = typename T::StageScales;
    using Source = BlockScaleSource<typename Scales::RunsB>;
    Gemm const& gemm = params.gemm;
    Control<T>& control = shared.control();
    wait_for_preceding_kernel();
    for (Cursor cursor; walk.on_tile; walk.advance()) {
      Tile const& tile = walk.tile;
      GatheredTile<T> const tokens(gemm, tile);
      Source gate(gemm.b.block_scale, tile, tile.n, tile.n_end),
          up(gemm.gate.up.block_scale, tile, tile.n, tile.n_end);
#pragma unroll 1
      for (int block = tile.k_begin; block < tile.k_end; ++block) {
        Scales& scales = shared.scales(cursor.slot);
        uint32_t const target =
            ptx::shared_address(scales.b[0].runs + scales.place_in_b(lane_index()));
        control.stage_empty[cursor.slot].wait(cursor.phase ^ 1);
        tokens.copy(block, shared.stage(cursor.slot), scales);
        gate.copy_next(target);
        up.copy_next(target + sizeof(scales.b[0]));
        control.tokens_landed[cursor.slot].arrive_after_copies();
        control.stage_full[cursor.slot].arrive_after_copies();
        cursor.advance(params.shared.stages);
      }
    }
    asm volatile("cp.async.wait_all;" ::: "memory");
  }

  CUTLASS_DEVICE static void pass_on(Params const& params, Shared<T> shared) {
    if (lane_index() != 0) return;
    Control<T>& control = shared.control();
    Scheduler<T> tiles(params, shared.groups());
    int until_release = params.release;
    for (Cursor cursor; tiles.has_next();) {
#pragma unroll 1
      for (int blocks = tiles.next_depth(); blocks != 0; --blocks) {
        control.tokens_landed[cursor.slot].wait(cursor.phase);
        release_to_async_proxy();
        control.stage_full[cursor.slot].arrive();
        cursor.advance(params.shared.stages);
        if (--until_release == 0) release_following_kernel();
      }
    }
    release_following_kernel();
  }
};

}  // namespace fp8gemm::persistent
