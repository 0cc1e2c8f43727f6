// Divides shared memory among stages, output staging and the small buffers. It runs on the host.
#pragma once

#include "gemm/persistent/epilogue.cuh"
#include "gemm/persistent/reducer.cuh"

namespace fp8gemm::persistent {

// `whole_sm` is the most that a block can have, and `useful_stages` the number of K blocks that it
// will ever load.
template <class T>
Error lay_out_shared(SharedLayout& layout, Gemm const& gemm, Options const& options, int splits,
                     int whole_sm, int64_t useful_stages) {
  constexpr int kReservedPerBlock = 1024;
  int const half_sm = (whole_sm - kReservedPerBlock) / 2;
  using Scales = typename T::StageScales;
  constexpr int kScaleBytes = std::is_empty_v<Scales> ? 0 : sizeof(Scales);
  constexpr int kStageBytes = sizeof(Stage<T>) + kScaleBytes;
  constexpr int kSlotBytes = T::kTeams * T::kRowWarps * Chunk<T>::kBytes;
  int const all_slots =
      gemm.out.aligned && Chunk<T>::kStorable ? T::kSlabs * Chunk<T>::kPerSlab : 0;
  int const few_slots = std::min(all_slots, 2048 / Chunk<T>::kBytes);
  int const partial_bytes = Reducer<T>::shared_bytes(splits);
  int64_t const group_bytes = T::kGrouped ? (gemm.batches + 1) * sizeof(Group) : 0;
  int64_t const fixed = partial_bytes + sizeof(Control<T>) + group_bytes;
  auto stages_in = [&](int budget, int slots) {
    return (budget - fixed - slots * kSlotBytes) / kStageBytes;
  };

  bool const share_sm =
      options.share_sm && T::kBlocksPerSm == 2 && stages_in(half_sm, few_slots) >= 2;
  int const budget = share_sm ? half_sm : whole_sm;
  int64_t const most = stages_in(budget, few_slots);
  if (most < 2) return "the tile, its split and the list of groups do not fit in shared memory";

  // A cooperative team that can stage its whole tile goes on to the next without waiting for
  // stores. With a long K, more stages gain more, and soonest where a stage is held until the next
  // is begun.
  bool const is_short = gemm.k <= (T::kScratchFragments != 0 ? 32 : 4) * kBlockK;
  bool const stage_all = !T::kPingpong && is_short && stages_in(budget, all_slots) >= 3;
  int64_t const wanted = options.stages != 0 ? options.stages
                         : stage_all         ? stages_in(budget, all_slots)
                                             : most;
  layout.stages = std::clamp<int64_t>(std::min({wanted, most, useful_stages}), 2, kMaxStages);
  layout.staging_slots =
      std::min<int>(all_slots, (budget - fixed - layout.stages * kStageBytes) / kSlotBytes);

  layout.staging = layout.stages * sizeof(Stage<T>);
  layout.partials = layout.staging + layout.staging_slots * kSlotBytes;
  layout.block_scales = layout.partials + partial_bytes;
  layout.control = layout.block_scales + layout.stages * kScaleBytes;
  layout.groups = layout.control + sizeof(Control<T>);
  layout.bytes = layout.groups + group_bytes;
  return nullptr;
}

}  // namespace fp8gemm::persistent
