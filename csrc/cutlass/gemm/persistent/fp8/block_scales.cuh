// FP32 block scales: their place in a stage, the warp that loads them, and how they reach the sums.
#pragma once

#include <cutlass/array.h>

#include "common/dependent_launch.cuh"
#include "gemm/persistent/pipeline.cuh"

namespace fp8gemm::persistent {

// How one operand's block scales map onto a tile. Rows are taken in runs that never cross a scale
// block, with one scale per run, so tiles of any width need no test for where a block ends.
template <int kTileRows, int kBlockRows_>
struct ScaleRuns {
  static constexpr int kBlockRows = kBlockRows_;
  static constexpr int kRunRows = std::gcd(kTileRows, kBlockRows);
  static constexpr int kCount = kTileRows / kRunRows;
};

// The MMAs use most of shared memory's bandwidth, so scales are placed for few, wide loads.
template <class G>
struct BlockScales {
  using RunsA = ScaleRuns<G::kTileM, G::kBlockRowsA>;
  using RunsB = ScaleRuns<G::kTileN, G::kBlockRowsB>;

  alignas(16) float a[RunsA::kCount];
  struct alignas(16) {
    float runs[RunsB::kCount];
  } b[G::kWeightSets];

  // A thread's two rows, 8 apart, become neighbours.
  CUTLASS_DEVICE static int place_in_a(unsigned run) {
    return G::kBlockRowsA == 1 ? run / 16 * 16 + run % 8 * 2 + run / 8 % 2 : run;
  }

  // A thread's columns, two in every 8, come together in fours.
  CUTLASS_DEVICE static int place_in_b(unsigned run) {
    bool const in_fours = G::kBlockRowsB == 1 && G::kTileN % 16 == 0;
    return in_fours ? run / 16 * 16 + run % 8 / 2 * 4 + run / 8 % 2 * 2 + run % 2 : run;
  }
};

// The block scale of weights that are scaled by channel, in the epilogue.
static __device__ float const kUnitScale = 1.0f;

// Copies one operand's scales for a tile, K block by K block, in whatever strides they have. This
// warp shares a scheduler with math warps, so every instruction per block counts.
template <class Runs>
class BlockScaleSource {
 public:
  CUTLASS_DEVICE BlockScaleSource(View view, Tile const& tile, int first_row, int end_row)
      : view_(view) {
    int const row = first_row + lane_index() * Runs::kRunRows;
    rows_left_ = min(end_row, first_row + Runs::kCount * Runs::kRunRows) - row;
    next_ = (view.data != nullptr ? static_cast<float const*>(view.data) : &kUnitScale) +
            tile.batch * view.batch_stride + row / Runs::kBlockRows * view.row_stride +
            tile.k_begin * view.column_stride;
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
  View view_;
  float const* next_;
  int rows_left_;
};

template <class T>
struct BlockScaleLoader {
  using Scales = typename T::StageScales;

  CUTLASS_DEVICE static void run(Params const& params, Shared<T> shared, TileWalk<T> walk) {
    Gemm const& gemm = params.gemm;
    Control<T>& control = shared.control();
    Scales const& first = shared.scales(0);
    uint32_t const target_a = ptx::shared_address(first.a + first.place_in_a(lane_index()));
    uint32_t const target_b = ptx::shared_address(first.b[0].runs + first.place_in_b(lane_index()));
    for (Cursor cursor; walk.on_tile; walk.advance()) {
      Tile const& tile = walk.tile;
      // An empty group's zeros must not meet another group's scales, or unwritten ones.
      auto const scales_of = [&](Operand const& operand) {
        return T::kRaggedK && tile.k_shift != 0 ? View{} : operand.block_scale;
      };
      BlockScaleSource<typename Scales::RunsA> a(scales_of(gemm.a), tile, tile.m, tile.m_end);
      BlockScaleSource<typename Scales::RunsB> b(scales_of(gemm.b), tile, tile.n, tile.n_end),
          up(scales_of(gemm.gate.up), tile, tile.n, tile.n_end);
      wait_for_preceding_kernel();
#pragma unroll 1
      for (int k = tile.k_begin; k < tile.k_end; ++k) {
        uint32_t const stage = cursor.slot * sizeof(Scales);
        control.stage_empty[cursor.slot].wait(cursor.phase ^ 1);
        a.copy_next(target_a + stage);
        b.copy_next(target_b + stage);
        if constexpr (T::kGated) up.copy_next(target_b + sizeof(first.b[0]) + stage);
        control.stage_full[cursor.slot].arrive_after_copies();
        cursor.advance(params.shared.stages);
      }
    }
    asm volatile("cp.async.wait_all;" ::: "memory");
  }
};

// A thread's scales for one fragment of one stage. Holding them lets the stage go before promotion.
template <class T>
class ScalingPromotion {
 public:
  using Scales = typename T::StageScales;

  CUTLASS_DEVICE ScalingPromotion(Scales const& stage, int warp_row, int set) {
    unsigned const lane = lane_index();
    if constexpr (kPerRow) {
      load<2>(rows_, stage.a + warp_row + stage.place_in_a(lane / 4));
    } else {
      rows_[0] = rows_[1] = stage.a[unsigned(warp_row) / Scales::RunsA::kRunRows];
    }
    constexpr int kWidth = kPerColumn          ? (T::kTileN % 16 == 0 ? 4 : 2)
                           : kColumnScales > 2 ? 4
                                               : kColumnScales;
#pragma unroll
    for (int i = 0; i < kColumnScales; i += kWidth) {
      load<kWidth>(columns_ + i,
                   stage.b[set].runs + (kPerColumn ? 4 * i + stage.place_in_b(2 * (lane % 4)) : i));
    }
  }

  CUTLASS_DEVICE void add(typename T::Fragment& sum, typename T::Fragment const& scratch) const {
#pragma unroll
    for (int i = 0; i < T::kFragmentSize; ++i) {
      int const group = i / 4;
      int const column = kPerColumn ? 2 * group + i % 2 : 8 * group / Scales::RunsB::kRunRows;
      sum[i] = fmaf(rows_[i / 2 % 2] * columns_[column], scratch[i], sum[i]);
    }
  }

 private:
  static constexpr bool kPerRow = T::kBlockRowsA == 1;
  static constexpr bool kPerColumn = T::kBlockRowsB == 1;
  static constexpr int kColumnScales = kPerColumn ? T::kTileN / 4 : Scales::RunsB::kCount;

  template <int kWidth>
  CUTLASS_DEVICE static void load(float* values, float const* source) {
    auto const loaded = *reinterpret_cast<cutlass::AlignedArray<float, kWidth> const*>(source);
#pragma unroll
    for (int i = 0; i < kWidth; ++i) values[i] = loaded[i];
  }

  float rows_[2];
  float columns_[kColumnScales + 3];  // The last load may run into the padding after the scales.
};

template <class T>
struct PlainPromotion {
  CUTLASS_DEVICE PlainPromotion(typename T::StageScales const&, int warp_row, int set) {}

  CUTLASS_DEVICE void add(typename T::Fragment& sum, typename T::Fragment const& scratch) const {
#pragma unroll
    for (int i = 0; i < T::kFragmentSize; ++i) sum[i] += scratch[i];
  }
};

}  // namespace fp8gemm::persistent
