// The mainloop: sums a tile's stages into accumulators.
//
// FP8 tensor cores keep too few bits of a running sum for long K. Fast accumulation accepts that.
// Otherwise each K block is multiplied into a scratch fragment and then promoted: added to FP32
// accumulators by ordinary arithmetic, which is also where block scales come in.
#pragma once

#include <cutlass/array.h>

#include "gemm/persistent/mma.cuh"
#include "gemm/persistent/pipeline.cuh"

namespace fp8gemm::sm90::native {

// A thread's scales for one slab of one stage. Holding them lets the stage go before promotion.
template <class T>
class Promotion {
 public:
  CUTLASS_DEVICE Promotion(StageScales<T> const& stage, int warp_row) {
    if constexpr (T::kBlockScaled) {
      unsigned const lane = lane_index();
      if constexpr (kPerRow) {
        load<2>(rows_, stage.a + warp_row + stage.place_in_a(lane / 4));
      } else {
        rows_[0] = rows_[1] = stage.a[unsigned(warp_row) / T::RunsA::kRunRows];
      }
      constexpr int kWidth = kPerColumn          ? (T::kTileN % 16 == 0 ? 4 : 2)
                             : kColumnScales > 2 ? 4
                                                 : kColumnScales;
#pragma unroll
      for (int i = 0; i < kColumnScales; i += kWidth) {
        load<kWidth>(columns_ + i,
                     stage.b + (kPerColumn ? 4 * i + stage.place_in_b(2 * (lane % 4)) : i));
      }
    }
  }

  CUTLASS_DEVICE void add(typename T::Fragment& sum, typename T::Fragment const& scratch) const {
#pragma unroll
    for (int i = 0; i < T::kFragmentSize; ++i) {
      if constexpr (T::kBlockScaled) {
        int const group = i / 4;
        int const column = kPerColumn ? 2 * group + i % 2 : 8 * group / T::RunsB::kRunRows;
        sum[i] = fmaf(rows_[i / 2 % 2] * columns_[column], scratch[i], sum[i]);
      } else {
        sum[i] += scratch[i];
      }
    }
  }

 private:
  static constexpr bool kPerRow = T::kBlockRowsA == 1;
  static constexpr bool kPerColumn = T::kBlockRowsB == 1;
  static constexpr int kColumnScales = kPerColumn ? T::kTileN / 4 : T::RunsB::kCount;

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
class Mainloop {
 public:
  using Accumulators = typename T::Accumulators;

  // `warp` counts within the team.
  CUTLASS_DEVICE Mainloop(Params const& params, Shared<T> shared, int warp)
      : shared_(shared),
        stages_(params, shared.control()),
        mma_(shared.stage(0), warp),
        warp_(warp) {}

  // Calls all_started() as soon as the tensor cores have been given the last of the tile.
  template <class Callback>
  CUTLASS_DEVICE void run(int blocks, Accumulators& sums, Callback all_started) {
    if constexpr (!T::kPromoting) {
      accumulate_in_place(blocks, sums, all_started);
    } else if constexpr (T::kTwoScratches) {
      promote_alternately(blocks, sums[0], all_started);
    } else {
      promote_slab_by_slab(blocks, sums, all_started);
    }
  }

  CUTLASS_DEVICE void skip(int blocks) { stages_.skip(blocks); }

 private:
  using Fragment = typename T::Fragment;

  // One stage's MMAs stay in flight while the next stage's are issued.
  template <class Callback>
  CUTLASS_DEVICE void accumulate_in_place(int blocks, Accumulators& sums, Callback all_started) {
    auto start_stage = [&](bool accumulate) {
      int const slot = stages_.acquire();
      cute::warpgroup_arrive();
#pragma unroll
      for (int slab = 0; slab < T::kSlabs; ++slab) mma_.start(sums[slab], slot, slab, accumulate);
      cute::warpgroup_commit_batch();
      return slot;
    };
    int previous = start_stage(false);
#pragma unroll 1
    for (int block = 1; block < blocks; ++block) {
      int const slot = start_stage(true);
      cute::warpgroup_wait<1>();
      stages_.release(previous);
      previous = slot;
    }
    all_started();
    cute::warpgroup_wait<0>();
    pin(sums);
    stages_.release(previous);
  }

  // The slabs share one scratch fragment. While this warpgroup promotes, another one multiplies.
  template <class Callback>
  CUTLASS_DEVICE void promote_slab_by_slab(int blocks, Accumulators& sums, Callback all_started) {
    Fragment scratch;
    auto step = [&](auto is_first) {
      int const slot = stages_.acquire();
#pragma unroll
      for (int slab = 0; slab < T::kSlabs; ++slab) {
        Promotion<T> const promotion = scales(slot, slab);
        start_scratch(scratch, slot, slab);
        if constexpr (is_first) clear(sums[slab]);  // Behind the MMA, this is free.
        promote<0>(sums[slab], scratch, slot, slab, promotion);
      }
    };
    step(std::true_type{});
#pragma unroll 4
    for (int block = 1; block < blocks; ++block) step(std::false_type{});
    all_started();
  }

  // One scratch fragment is promoted while the tensor cores fill the other. ptxas serialises MMAs
  // that it cannot pair with their wait, so the overlap ends with each unrolled run of stages.
  template <class Callback>
  CUTLASS_DEVICE void promote_alternately(int blocks, Fragment& sum, Callback all_started) {
    constexpr int kRun = 4;
    Fragment scratch[2];
    clear(sum);
#pragma unroll 1
    for (; blocks % kRun != 0; --blocks) {
      int const slot = start_next(scratch[0]);
      promote<0>(sum, scratch[0], slot, 0, scales(slot, 0));
    }
    if (blocks == 0) all_started();
#pragma unroll 1
    for (; blocks != 0; blocks -= kRun) {
      int previous = start_next(scratch[0]);
#pragma unroll
      for (int i = 1; i < kRun; ++i) {
        Promotion<T> const promotion = scales(previous, 0);
        int const slot = start_next(scratch[i % 2]);
        promote<1>(sum, scratch[(i - 1) % 2], previous, 0, promotion);
        previous = slot;
      }
      if (blocks == kRun) all_started();
      promote<0>(sum, scratch[(kRun - 1) % 2], previous, 0, scales(previous, 0));
    }
  }

  CUTLASS_DEVICE void start_scratch(Fragment& scratch, int slot, int slab) const {
    pin(scratch);
    cute::warpgroup_arrive();
    mma_.start(scratch, slot, slab, false);
    cute::warpgroup_commit_batch();
  }

  CUTLASS_DEVICE int start_next(Fragment& scratch) {
    int const slot = stages_.acquire();
    start_scratch(scratch, slot, 0);
    return slot;
  }

  CUTLASS_DEVICE Promotion<T> scales(int slot, int slab) const {
    return {shared_.scales(slot), T::warp_row(warp_, slab)};
  }

  // Adds `scratch` to `sum` once all but the latest kInFlight MMA batches have finished.
  template <int kInFlight>
  CUTLASS_DEVICE void promote(Fragment& sum, Fragment& scratch, int slot, int slab,
                              Promotion<T> const& promotion) const {
    cute::warpgroup_wait<kInFlight>();
    pin(scratch);
    if (slab == T::kSlabs - 1) stages_.release(slot);
    promotion.add(sum, scratch);
    pin(sum);  // Additions that sank below the next MMA would need a copy of `scratch`.
  }

  Shared<T> shared_;
  StageReader<T> stages_;
  Mma<T> mma_;
  int warp_;
};

}  // namespace fp8gemm::sm90::native
