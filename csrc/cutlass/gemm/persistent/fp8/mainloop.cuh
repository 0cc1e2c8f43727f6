// The FP8 mainloops, by their number of scratch fragments.
//
// FP8 tensor cores keep too few bits of a running sum for long K. Fast accumulation accepts that.
// Otherwise each K block is multiplied into a scratch fragment and then promoted: added to FP32
// accumulators by ordinary arithmetic, which is also where block scales come in.
#pragma once

#include "gemm/persistent/fp8/mma.cuh"

namespace fp8gemm::persistent {

// Each has run(blocks, sums, all_started), which calls all_started() as soon as the tensor cores
// have been given the last of the tile.
template <class T, int kScratchFragments>
class Fp8Mainloop;

template <class T>
class Fp8MainloopBase {
 public:
  // `warp` counts within the team.
  CUTLASS_DEVICE Fp8MainloopBase(Params const& params, Shared<T> shared, int warp)
      : shared_(shared),
        stages_(params, shared.control()),
        mma_(shared.stage(0), warp),
        warp_(warp) {}

  CUTLASS_DEVICE void skip(int blocks) { stages_.skip(blocks); }

  // If this warpgroup has only padding in the next tile, it frees that tile's stages unread.
  CUTLASS_DEVICE bool sits_out(int blocks) {
    if (T::slab_row(warp_, 0) < stages_.rows_in_use()) return false;
#pragma unroll 1
    for (; blocks != 0; --blocks) stages_.release(stages_.acquire());
    return true;
  }

 protected:
  using Fragment = typename T::Fragment;
  using Promotion = typename T::template Promotion<T>;

  CUTLASS_DEVICE void start_scratch(Fragment& scratch, int slot, int fragment) const {
    pin(scratch);
    cute::warpgroup_arrive();
    mma_.start(scratch, slot, fragment, false);
    cute::warpgroup_commit_batch();
  }

  CUTLASS_DEVICE Promotion scales(int slot, int fragment) const {
    return {shared_.scales(slot), T::warp_row(warp_, T::slab_of(fragment)), T::set_of(fragment)};
  }

  // Adds `scratch` to `sum` once all but the latest kInFlight MMA batches have finished.
  template <int kInFlight>
  CUTLASS_DEVICE void promote(Fragment& sum, Fragment& scratch, int slot, int fragment,
                              Promotion const& promotion) const {
    cute::warpgroup_wait<kInFlight>();
    pin(scratch);
    if (fragment == T::kFragments - 1) stages_.release(slot);
    promotion.add(sum, scratch);
    pin(sum);  // Additions that sank below the next MMA would need a copy of `scratch`.
  }

  Shared<T> shared_;
  StageReader<T> stages_;
  Fp8Mma<T> mma_;
  int warp_;
};

// Fast accumulation. One stage's MMAs stay in flight while the next stage's are issued.
template <class T>
class Fp8Mainloop<T, 0> : public Fp8MainloopBase<T> {
  using Base = Fp8MainloopBase<T>;
  using Base::mma_, Base::stages_;

 public:
  using Base::Base;

  template <class Callback>
  CUTLASS_DEVICE void run(int blocks, typename T::Accumulators& sums, Callback all_started) {
    auto start_stage = [&](bool accumulate) {
      int const slot = stages_.acquire();
      cute::warpgroup_arrive();
#pragma unroll
      for (int i = 0; i < T::kFragments; ++i) mma_.start(sums[i], slot, i, accumulate);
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
};

// Two warpgroups that start their MMAs together also promote together, and leave the tensor cores
// idle. Scales by column make that pause long enough to be worth two barriers.
template <class T>
class MmaTurns {
 public:
  CUTLASS_DEVICE explicit MmaTurns(int warp) : mine_(warp / kWarpgroupWarps) {}

  CUTLASS_DEVICE void take() const {
    if constexpr (kNeeded) sync_named<kThreads>(mine_);
  }
  CUTLASS_DEVICE void pass() const {
    if constexpr (kNeeded) arrive_at_named<kThreads>(mine_ ^ 1);
  }

  // Between tiles the turn is the first warpgroup's.
  CUTLASS_DEVICE void begin_tile() const {
    if (mine_ != 0) take();
  }
  CUTLASS_DEVICE void end_tile() const {
    if (mine_ == 0) take();
  }

 private:
  static constexpr bool kNeeded = T::kBlockRowsB == 1 && T::kRowWarpgroups == 2 && T::kTileN >= 64;
  static constexpr int kThreads = 2 * kWarpgroupThreads;
  int mine_;
};

// All fragments share one scratch. While this warpgroup promotes, another one multiplies, and has
// barely enough work to cover that. So the loop turns while an MMA is in flight.
template <class T>
class Fp8Mainloop<T, 1> : public Fp8MainloopBase<T> {
  // Waiting for the next stage behind the MMA holds this one longer, which half an SM cannot
  // afford.
  static constexpr bool kWaitsAhead = T::kBlockScaled && T::kBlocksPerSm == 1;

 public:
  using Fp8MainloopBase<T>::Fp8MainloopBase;

  template <class Callback>
  CUTLASS_DEVICE void run(int blocks, typename T::Accumulators& sums, Callback all_started) {
    constexpr int kLast = T::kFragments - 1;
    MmaTurns<T> const turns(this->warp_);
    typename T::Fragment scratch;
    int slot = this->stages_.acquire();
    auto promotion = this->scales(slot, 0);
    turns.begin_tile();
    this->start_scratch(scratch, slot, 0);
    turns.pass();
    clear(sums);  // Behind the MMA, this is free.
    auto const finish = [&](int fragment) {
      this->template promote<0>(sums[fragment], scratch, slot, fragment, promotion);
    };
    auto const start = [&](int fragment) {
      promotion = this->scales(slot, fragment);
      turns.take();
      this->start_scratch(scratch, slot, fragment);
      turns.pass();
    };
    auto const start_the_others = [&] {
#pragma unroll
      for (int i = 0; i < kLast; ++i) finish(i), start(i + 1);
    };
    start_the_others();
#pragma unroll 2
    for (int block = 1; block < blocks; ++block) {
      if constexpr (!kWaitsAhead) finish(kLast);
      int const next = this->stages_.acquire();
      if constexpr (kWaitsAhead) finish(kLast);
      slot = next;
      start(0);
      start_the_others();
    }
    all_started();
    finish(kLast);
    turns.end_tile();
  }
};

// For a warpgroup that has the tensor cores to itself: one scratch is promoted while they fill the
// other. ptxas serialises MMAs that it cannot pair with their wait, so the overlap ends with each
// unrolled run of stages.
template <class T>
class Fp8Mainloop<T, 2> : public Fp8MainloopBase<T> {
  using Base = Fp8MainloopBase<T>;
  using Base::scales;
  static_assert(T::kFragments == 1);

 public:
  using Base::Base;

  template <class Callback>
  CUTLASS_DEVICE void run(int blocks, typename T::Accumulators& sums, Callback all_started) {
    constexpr int kRun = 4;
    typename T::Fragment scratch[2], &sum = sums[0];
    clear(sum);
#pragma unroll 1
    for (; blocks % kRun != 0; --blocks) {
      int const slot = start_next(scratch[0]);
      this->template promote<0>(sum, scratch[0], slot, 0, scales(slot, 0));
    }
    if (blocks == 0) all_started();
#pragma unroll 1
    for (; blocks != 0; blocks -= kRun) {
      int previous = start_next(scratch[0]);
#pragma unroll
      for (int i = 1; i < kRun; ++i) {
        auto const promotion = scales(previous, 0);
        int const slot = start_next(scratch[i % 2]);
        this->template promote<1>(sum, scratch[(i - 1) % 2], previous, 0, promotion);
        previous = slot;
      }
      if (blocks == kRun) all_started();
      this->template promote<0>(sum, scratch[(kRun - 1) % 2], previous, 0, scales(previous, 0));
    }
  }

 private:
  CUTLASS_DEVICE int start_next(typename T::Fragment& scratch) {
    int const slot = this->stages_.acquire();
    this->start_scratch(scratch, slot, 0);
    return slot;
  }
};

}  // namespace fp8gemm::persistent
