// Shared memory, and the barriers through which the loaders and the math warps hand it over.
#pragma once

#include <cutlass/arch/barrier.h>

#include "formats/microscales.h"
#include "gemm/persistent/scheduler.cuh"

namespace fp8gemm::sm90::native {

using Barrier = cutlass::arch::ClusterBarrier;
using ByteBarrier = cutlass::arch::ClusterTransactionBarrier;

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
  uint8_t b[T::kTileN * T::kRowBytesB];
};

// The MMAs use most of shared memory's bandwidth, so scales are placed for few, wide loads.
template <class T, bool kMicroscaled = T::kMicroscaled>
struct StageScales {
  alignas(16) float a[T::RunsA::kCount];
  alignas(16) float b[T::RunsB::kCount];

  // A thread's two rows, 8 apart, become neighbours.
  CUTLASS_DEVICE static int place_in_a(unsigned run) {
    return T::kBlockRowsA == 1 ? run / 16 * 16 + run % 8 * 2 + run / 8 % 2 : run;
  }

  // A thread's columns, two in every 8, come together in fours.
  CUTLASS_DEVICE static int place_in_b(unsigned run) {
    bool const in_fours = T::kBlockRowsB == 1 && T::kTileN % 16 == 0;
    return in_fours ? run / 16 * 16 + run % 8 / 2 * 4 + run / 8 % 2 * 2 + run % 2 : run;
  }
};

// The weights' microscales, swizzled as they are in memory.
template <class T>
struct StageScales<T, true> {
  static constexpr int kDown = divide_up(T::kTileM, kAtomRows);
  static constexpr int kAcross = atoms_across(T::kTileK, T::kMicroBlock);
  alignas(16) uint8_t atoms[kDown * kAcross * kAtomBytes];
};

// The epilogue's inputs for one tile.
template <class T>
struct alignas(16) Vectors {
  static constexpr int kTokens = T::kTransposed ? T::kTileN : T::kTileM;
  static constexpr int kChannels = T::kTransposed ? T::kTileM : T::kTileN;

  // A thread's columns come in pairs, so one load fetches all that two of them need.
  struct alignas(16) ChannelPair {
    float scales[2], biases[2];
  };
  ChannelPair channels[kChannels / 2];
  float token_scales[T::kTokenScaled ? kTokens : 2];
  Tile tile;
};

template <class T>
struct Control {
  Vectors<T> vectors[T::kTeams];
  ByteBarrier stage_full[kMaxStages];
  Barrier stage_empty[kMaxStages];
  ByteBarrier tokens_landed[T::kReordersStages ? kMaxStages : 1];
  Barrier vectors_full[T::kTeams], vectors_empty[T::kTeams];
  Barrier turn[T::kTeams];
  ByteBarrier partials_full[T::kRowWarps];
  Barrier partials_empty[T::kRowWarps];

  // Barriers are initialised one at a time, so three threads take a part each.
  CUTLASS_DEVICE void initialise(int part, Grid const& grid) {
    if (part == 0) {
      int const for_b = T::kReordersStages ? T::kReorderingWarps * kWarpThreads : 1;
      initialise(stage_full, 1 + for_b + (T::kBlockScaled ? kWarpThreads : 0));
    } else if (part == 1) {
      // A stage is written by every block in its cluster row and column, and so freed by all.
      int const own = T::kLanesReadStages ? kWarpThreads : 1;
      initialise(stage_empty, (own + grid.cluster_m + grid.cluster_n - 2) * T::kTeamWarps);
    } else {
      if constexpr (T::kReordersStages) initialise(tokens_landed, 1);
      initialise(vectors_full, (T::kTokenScaled ? 2 : 1) * kWarpThreads);
      initialise(vectors_empty, T::kTeamWarps * kWarpThreads);
      initialise(turn, T::kTeamWarps);
      initialise(partials_full, 1);
      initialise(partials_empty, 1);
    }
    cutlass::arch::fence_barrier_init();
  }

 private:
  template <class AnyBarrier, int kCount>
  CUTLASS_DEVICE static void initialise(AnyBarrier (&barriers)[kCount], int arrivals) {
#pragma unroll
    for (int i = 0; i < kCount; ++i) barriers[i].init(arrivals);
  }
};

// Typed access to the regions of SharedLayout.
template <class T>
class Shared {
 public:
  CUTLASS_DEVICE Shared(uint8_t* base, SharedLayout const& layout) : base_(base), layout_(layout) {}

  CUTLASS_DEVICE Stage<T>& stage(int slot) const { return at<Stage<T>>(0)[slot]; }
  CUTLASS_DEVICE StageScales<T>& scales(int slot) const {
    return at<StageScales<T>>(layout_.block_scales)[slot];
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
    // Each of the first lanes reports to one block of this block's cluster row and column.
    Grid const& grid = params.grid;
    int const lane = lane_index();
    Seat sharer = Seat::mine(grid);
    if (lane < grid.cluster_m) {
      sharer.m = lane;
    } else {
      int const other = lane - grid.cluster_m;
      sharer.n = other + (other >= sharer.n);
    }
    reports_to_ = lane < grid.cluster_m + grid.cluster_n - 1 ? sharer.rank(grid) : -1;
    if (T::kLanesReadStages && reports_to_ == Seat::mine(grid).rank(grid)) reports_to_ = -1;
  }

  // Waits for the next stage and returns its slot.
  CUTLASS_DEVICE int acquire() {
    int const slot = cursor_.slot;
    control_.stage_full[slot].wait(cursor_.phase);
    cursor_.advance(stages_);
    return slot;
  }

  CUTLASS_DEVICE void release(int slot) const {
    if constexpr (T::kLanesReadStages) control_.stage_empty[slot].arrive();
    control_.stage_empty[slot].arrive(reports_to_, reports_to_ >= 0);
  }

  // Passes over the stages of a tile that the other team computes.
  CUTLASS_DEVICE void skip(int blocks) { cursor_.skip(blocks, stages_); }

 private:
  Control<T>& control_;
  Cursor cursor_;
  int stages_;
  int reports_to_;
};

}  // namespace fp8gemm::sm90::native
