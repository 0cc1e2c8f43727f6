// The mainloop: a ring of stages filled by cp.async, and multiplied from registers.
//
// Except with fast accumulation, each K block is multiplied into a scratch fragment and then
// promoted: added to the sums by FP32 arithmetic, which is also where block scales come in.
#pragma once

#include "common/barrier.cuh"
#include "gemm/mma_sync/loader.cuh"

namespace fp8gemm::mma_sync {

template <class T>
CUTLASS_DEVICE void multiply_stage(typename T::Stage& stage, typename T::Sums& sums) {
  using namespace cute;
  typename T::Mma const mma;
  Tensor a = make_tensor(make_smem_ptr(stage.a), StageLayout<T::kTileM>{});
  Tensor b = make_tensor(make_smem_ptr(stage.b), StageLayout<T::kTileN>{});
  Tensor own_a = mma.get_slice(threadIdx.x).partition_fragment_A(a);  // (values, M, K)
  Tensor own_b = mma.get_slice(threadIdx.x).partition_fragment_B(b);  // (values, N, K)
  auto const copy_a = make_tiled_copy_A(Copy_Atom<SM75_U32x4_LDSM_N, typename T::ElementA>{}, mma);
  auto const copy_b = make_tiled_copy_B(Copy_Atom<SM75_U32x4_LDSM_N, typename T::ElementB>{}, mma);
  auto const thread_a = copy_a.get_slice(threadIdx.x);
  auto const thread_b = copy_b.get_slice(threadIdx.x);
#pragma unroll
  for (int k = 0; k < size<2>(own_a); ++k) {
    copy(copy_a, thread_a.partition_S(a)(_, _, k), thread_a.retile_D(own_a)(_, _, k));
    copy(copy_b, thread_b.partition_S(b)(_, _, k), thread_b.retile_D(own_b)(_, _, k));
    gemm(mma, own_a(_, _, k), own_b(_, _, k), sums);
  }
}

template <class T>
CUTLASS_DEVICE void promote(typename T::Stage const& stage, typename T::Sums const& scratch,
                            typename T::Sums& sums) {
  auto const places = T::places();
#pragma unroll
  for (int i = 0; i < cute::size(sums); ++i) {
    float scale = 1.0f;
    if constexpr (T::kBlockScaled) {
      scale = stage.scales_a[T::kScalesA == 1 ? 0 : int(cute::get<0>(places(i)))] *
              stage.scales_b[T::kScalesB == 1 ? 0 : int(cute::get<1>(places(i)))];
    }
    sums(i) = fmaf(scale, scratch(i), sums(i));
  }
}

// Leaves shared memory free for other use.
template <class T>
CUTLASS_DEVICE void run_mainloop(Operand const& tokens, Operand const& weights, Tile const& tile,
                                 typename T::Shared& shared, typename T::Sums& sums) {
  OperandLoader<T, T::kTileM, T::kBlockRowsA> const a(tokens, tile, tile.m, tile.m_end);
  OperandLoader<T, T::kTileN, T::kBlockRowsB> const b(weights, tile, tile.n, tile.n_end);
  int const blocks = cutlass::ceil_div(tile.k_end - tile.k, kBlockK);
  auto stage_of = [&](unsigned k) -> auto& { return shared.stages[k % T::kStages]; };
  auto load = [&](int k) {
    if (k < blocks) {
      a.load(stage_of(k).a, stage_of(k).scales_a, tile.k + k * kBlockK);
      b.load(stage_of(k).b, stage_of(k).scales_b, tile.k + k * kBlockK);
    }
    cute::cp_async_fence();  // Empty groups keep the count of those in flight constant.
  };

#pragma unroll 1
  for (int i = 0; i < T::kStages - 1; ++i) load(i);
  cute::clear(sums);
#pragma unroll 1
  for (int k = 0; k < blocks; ++k) {
    ptx::wait_for_copies<T::kStages - 2>();
    sync_block();  // This stage has arrived for all, and all are done with the previous one.
    load(k + T::kStages - 1);
    if constexpr (T::kPromoting) {
      typename T::Sums scratch;
      cute::clear(scratch);
      multiply_stage<T>(stage_of(k), scratch);
      promote<T>(stage_of(k), scratch, sums);
    } else {
      multiply_stage<T>(stage_of(k), sums);
    }
  }
  sync_block();
}

}  // namespace fp8gemm::mma_sync
