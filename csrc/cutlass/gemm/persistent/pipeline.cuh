// Shared memory, and the barriers through which the loaders and the math warps hand it over.
#pragma once

#include "common/barrier.cuh"
#include "gemm/persistent/scheduler.cuh"

namespace fp8gemm::persistent {

// A position in a ring of buffers. The phase tells this lap from the one before.
struct Cursor {
  int slot = 0;
  uint32_t phase = 0;

  CUTLASS_DEVICE void advance(int slots) {
    if (++slot == slots) slot = 0, phase ^= 1;
  }

  CUTLASS_DEVICE void skip(unsigned count, unsigned slots) {
    unsigned const laps = (slot + count) / slots;
    slot += count - laps * slots;
    phase ^= laps % 2;
  }
};

template <class T>
struct Stage {
  uint8_t a[T::kTileM * T::kRowBytesA];
  uint8_t b[T::kSetsB * T::kTileN * T::kRowBytesB];
};

// The epilogue's inputs for one tile.
template <class T>
struct alignas(16) Vectors {
  static constexpr int kTokens = T::kTransposed ? T::kTileN : T::kTileM;
  static constexpr int kChannels = T::kTransposed ? T::kResultsM : T::kTileN;

  // A thread's columns come in pairs, so one load fetches all that two of them need.
  struct alignas(16) ChannelPair {
    float scales[2], biases[2];
  };
  ChannelPair channels[T::kWeightSets][kChannels / 2];
  float token_scales[T::kTokenScaled ? kTokens : 2];
  Tile tile;
  typename T::template ChannelScales<T>::ForMainloop for_mainloop[T::kWeightSets];
};

constexpr int kGatheringWarps = 2;

template <class T>
CUTLASS_DEVICE bool is_gathering(Params const& params) {
  return T::kGathersInLoader && params.gemm.token_rows != nullptr;
}

template <class T>
struct Control {
  static constexpr int kHelpers = T::template Tokens<T>::kHelpers;

  Vectors<T> vectors[T::kTeams];
  alignas(16) uint32_t
      row_starts[kGatheringWarps][T::kGathersInLoader ? T::kTileM / kGatheringWarps : 1];
  Barrier stage_full[kMaxStages];
  Barrier stage_empty[kMaxStages];
  Barrier tokens_landed[kHelpers != 0 || T::kGathersInLoader ? kMaxStages : 1];
  Barrier vectors_full[T::kTeams], vectors_empty[T::kTeams];
  Barrier turn[T::kTeams];
  Barrier partials_full[T::kRowWarps];
  Barrier partials_empty[T::kRowWarps];
  int rows_in_use[T::kSkipsPadding ? kMaxStages : 1];  // Of the tile that begins with a stage.

  // Barriers are initialised one at a time, so three threads take a part each.
  CUTLASS_DEVICE void initialise(int part, Params const& params) {
    Grid const& grid = params.grid;
    if (part == 0) {
      int const scale_warps = is_gathering<T>(params) ? kGatheringWarps : 1;
      initialise(stage_full, 1 + (kHelpers != 0 ? kHelpers : 1) + scale_warps * T::kScaleArrivals);
    } else if (part == 1) {
      // A stage is freed by every block that shares loads, even a diagonal neighbour. One that
      // lies outside the output waits for no data, and could otherwise get a lap ahead of it.
      int const own = T::kLanesReadScales ? kWarpThreads : 1;
      initialise(stage_empty, (own + grid.cluster_m * grid.cluster_n - 1) * T::kTeamWarps);
    } else {
      if constexpr (kHelpers != 0) initialise(tokens_landed, 1);
      if constexpr (T::kGathersInLoader) initialise(tokens_landed, kGatheringWarps * kWarpThreads);
      initialise(vectors_full, (T::kTokenScaled ? 2 : 1) * kWarpThreads);
      initialise(vectors_empty, T::kTeamWarps * kWarpThreads);
      initialise(turn, T::kTeamWarps);
      initialise(partials_full, 1);
      initialise(partials_empty, 1);
    }
    release_new_barriers();
  }

 private:
  template <int kCount>
  CUTLASS_DEVICE static void initialise(Barrier (&barriers)[kCount], int arrivals) {
#pragma unroll
    for (int i = 0; i < kCount; ++i) barriers[i].initialise(arrivals);
  }
};

// Typed access to the regions of SharedLayout.
template <class T>
class Shared {
 public:
  CUTLASS_DEVICE Shared(uint8_t* base, SharedLayout const& layout) : base_(base), layout_(layout) {}

  CUTLASS_DEVICE Stage<T>& stage(int slot) const { return at<Stage<T>>(0)[slot]; }
  CUTLASS_DEVICE typename T::StageScales& scales(int slot) const {
    return at<typename T::StageScales>(layout_.block_scales)[slot];
  }
  CUTLASS_DEVICE uint8_t* staging() const { return base_ + layout_.staging; }
  CUTLASS_DEVICE float4* partials() const { return at<float4>(layout_.partials); }
  CUTLASS_DEVICE Group* groups() const { return at<Group>(layout_.groups); }
  CUTLASS_DEVICE Control<T>& control() const { return *at<Control<T>>(layout_.control); }

 private:
  template <class Region>
  CUTLASS_DEVICE Region* at(int offset) const {
    return reinterpret_cast<Region*>(base_ + offset);
  }

  uint8_t* base_;
  SharedLayout const& layout_;
};

// A math warp's end of the stage ring.
template <class T>
class StageReader {
 public:
  CUTLASS_DEVICE StageReader(Params const& params, Control<T>& control)
      : control_(control), stages_(params.shared.stages) {
    // Each of the first lanes reports to one of the blocks that have this part of K.
    Grid const& grid = params.grid;
    Seat const mine = Seat::mine(grid);
    int const lane = lane_index(), sharer = Seat{0, 0, mine.split}.rank(grid) + lane;
    bool const is_told_directly = T::kLanesReadScales && sharer == mine.rank(grid);
    reports_to_ = lane < grid.cluster_m * grid.cluster_n && !is_told_directly ? sharer : -1;
  }

  // Waits for the next stage and returns its slot.
  CUTLASS_DEVICE int acquire() {
    int const slot = cursor_.slot;
    control_.stage_full[slot].wait(cursor_.phase);
    cursor_.advance(stages_);
    return slot;
  }

  // The MMAs that read the stage have completed. Lanes that loaded from it each say so.
  CUTLASS_DEVICE void release(int slot) const {
    if constexpr (T::kLanesReadScales) control_.stage_empty[slot].arrive();
    if constexpr (T::kLanesReadOperands) {  // Which another block's multicast will overwrite.
      __syncwarp();
      if (reports_to_ >= 0) release_to_cluster();
    }
    if (reports_to_ >= 0) control_.stage_empty[slot].arrive_at(reports_to_);
  }

  // Waits for the next tile's first stage, which tells.
  CUTLASS_DEVICE int rows_in_use() const {
    control_.stage_full[cursor_.slot].wait(cursor_.phase);
    return __shfl_sync(~0u, control_.rows_in_use[cursor_.slot], 0);
  }

  // Passes over the stages of a tile that the other team computes.
  CUTLASS_DEVICE void skip(int blocks) { cursor_.skip(blocks, stages_); }

 private:
  Control<T>& control_;
  Cursor cursor_;
  int stages_;
  int reports_to_;
};

}  // namespace fp8gemm::persistent
