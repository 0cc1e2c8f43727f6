// One persistent block: a warpgroup or two of loaders, and one to three math warpgroups.
#pragma once

#include <cutlass/arch/reg_reconfig.h>

#include <cute/arch/copy_sm90_desc.hpp>

#include "gemm/persistent/epilogue.cuh"
#include "gemm/persistent/operand_loader.cuh"
#include "gemm/persistent/reducer.cuh"
#include "gemm/persistent/vector_loader.cuh"

namespace fp8gemm::persistent {

// The branches test bits, since ptxas would turn a chain of comparisons into a slow jump table.
template <class T>
CUTLASS_DEVICE void load_tiles(Params const& params, Shared<T> shared, TileWalk<T> walk, int warp) {
  bool const is_first = warp % 2 == 0;
  if constexpr (T::kGathersInLoader) {
    using Gather = typename T::template Gather<T>;
    if (is_gathering<T>(params) && warp != 1) {
      if (warp == 2) return Gather::pass_on(params, shared, walk);
      return is_first ? Gather::template copy<0>(params, shared, walk)
                      : Gather::template copy<1>(params, shared, walk);
    }
  }
  if (warp < 2) {
    is_first ? OperandLoader<T, true>(params, shared, walk).run()
             : OperandLoader<T, false>(params, shared, walk).run();
  } else if (T::kLoaderWarpgroups > 1 && warp >= kWarpgroupWarps) {
    T::template Tokens<T>::help(params, shared, warp - kWarpgroupWarps);
  } else if (is_first) {
    load_channel_vectors(params, shared, walk, [](Tile const&) {});
  } else {
    T::template ScaleLoader<T>::run(params, shared, walk);
  }
}

// The first four math warps take a part each, through one thread.
template <class T>
CUTLASS_DEVICE void initialise(Params const& params, Shared<T> shared, int math_warp) {
  if (math_warp >= kWarpgroupWarps || !cute::elect_one_sync()) return;
  if (math_warp != 0) return shared.control().initialise(math_warp - 1, params);
  cute::prefetch_tma_descriptor(&params.maps_a.whole);
  cute::prefetch_tma_descriptor(&params.maps_b.whole);
  if (params.a.has_edge) cute::prefetch_tma_descriptor(&params.maps_a.edge);
  if (params.b.has_edge) cute::prefetch_tma_descriptor(&params.maps_b.edge);
  if constexpr (T::kGated) {
    cute::prefetch_tma_descriptor(&static_cast<GatedParams const&>(params).maps_up.whole);
  }
  if (params.shared.staging_slots != 0) cute::prefetch_tma_descriptor(&params.map_out);
}

// The first read of a parameter can miss the constant cache. Math warps have time for that while
// the first stage is on its way, and none in the epilogue.
CUTLASS_DEVICE void fetch_epilogue_parameters(Gemm const& gemm) {
  auto const bits = uintptr_t(gemm.out.data) | uintptr_t(gemm.result_scale) |
                    uintptr_t(gemm.addend.data) | uintptr_t(gemm.channel_factors.data);
  if (bits == 1 || gemm.out.aligned == 2) __nanosleep(0);  // A use that ptxas has to keep.
}

template <class T>
CUTLASS_DEVICE void compute_tiles(Params const& params, Shared<T> shared, int math_warp) {
  int const team = T::kPingpong ? math_warp / T::kTeamWarps : 0;
  int const warp = math_warp - team * T::kTeamWarps;
  Barrier* const turn = shared.control().turn;
  Scheduler<T> tiles(params, shared.groups());
  typename T::template Mainloop<T> mainloop(params, shared, warp);
  Reducer<T> reducer(params.grid, shared, warp);
  Epilogue<T> epilogue(params, shared, team, warp);
  fetch_epilogue_parameters(params.gemm);
  wait_for_preceding_kernel();

  Cursor order;  // Whose tile comes next.
  for (; tiles.has_next(); order.advance(T::kTeams)) {
    int const blocks = tiles.next_depth();
    if constexpr (T::kPingpong) {
      if (order.slot != team) {
        mainloop.skip(blocks);
        continue;
      }
      turn[team].wait(order.phase ^ (team == 0));
    }
    if constexpr (T::kSkipsPadding) {
      if (mainloop.sits_out(blocks)) {
        epilogue.sit_out();
        continue;
      }
    }
    typename T::Accumulators sums;
    mainloop.run(blocks, sums, [&] {
      if (T::kPingpong && lane_index() == 0) turn[team ^ 1].arrive();
    });
    epilogue.run(sums, reducer.reduce(sums, tiles.has_next()));
    __syncwarp();  // Unless ptxas sees the warp whole again, it moves descriptors for every MMA.
  }
  epilogue.drain();
}

template <class T>
CUTLASS_DEVICE void run_block(Params const& params, uint8_t* memory) {
  Shared<T> const shared(memory, params.shared);
  int const warp = __shfl_sync(~0u, threadIdx.x / kWarpThreads, 0);

  constexpr int kLoaderWarps = T::kLoaderWarpgroups * kWarpgroupWarps;
  if (warp >= kLoaderWarps) initialise(params, shared, warp - kLoaderWarps);
  if constexpr (T::kGrouped) {
    list_groups<T>(params, shared.groups());
    sync_block();
  }

  // The last block to start sets the pace of a chain of kernels, so the loaders find their first
  // tile while the barriers are being initialised.
  TileWalk<T> walk{{params, shared.groups()}};
  if (warp < kLoaderWarps) walk.advance();
  sync_block();
  if (params.grid.cluster_m * params.grid.cluster_n * params.grid.splits > 1) sync_cluster();

  if (warp < kLoaderWarps) {
    if constexpr (T::kTradesRegisters) cutlass::arch::warpgroup_reg_dealloc<T::kLoaderRegisters>();
    load_tiles(params, shared, walk, warp);
  } else {
    if constexpr (T::kTradesRegisters) cutlass::arch::warpgroup_reg_alloc<T::kMathRegisters>();
    compute_tiles(params, shared, warp - kLoaderWarps);
  }
}

}  // namespace fp8gemm::persistent
