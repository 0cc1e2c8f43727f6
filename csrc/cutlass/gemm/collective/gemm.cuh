// The host side of the collective family.
#pragma once

#include <cutlass/gemm/device/gemm_universal_adapter.h>

#include "common/small_tensors.h"
#include "gemm/collective/groups.cuh"

// CUTLASS 4.3.5 calls this as it describes a tensor, and our libraries do not link the driver.
inline CUresult cuDriverGetVersion(int* version) {
  return cudaDriverGetVersion(version) == cudaSuccess ? CUDA_SUCCESS : CUDA_ERROR_UNKNOWN;
}

namespace fp8gemm::collective {

using fp8gemm::describe;

inline Error describe(cutlass::Status status) {
  if (status == cutlass::Status::kSuccess) return nullptr;
  Error const cause = describe(cudaGetLastError());
  return cause != nullptr ? cause : cutlassGetStatusString(status);
}

template <class T, class Tags>
class CollectiveGemm {
 public:
  using Arguments = Gemm;
  using Parts = collective::Parts<T, Tags>;
  using Kernel = typename Parts::Kernel;

  Error plan(Gemm const& gemm, Options const& options, int64_t& workspace) {
    options_ = options;
    FP8GEMM_TRY(cudaFuncSetAttribute(cutlass::device_kernel<Kernel>,
                                     cudaFuncAttributeMaxDynamicSharedMemorySize,
                                     Kernel::SharedStorageSize));
    Gemm const oriented = T::orient(gemm);
    workspace = cutlass_bytes_ = Kernel::get_workspace_size(arguments(oriented));
    if constexpr (T::kGrouped) workspace = groups(oriented, nullptr).bytes();
    return nullptr;
  }

  // Kernel::can_implement is not asked: it takes K and N for the pitches, which the caller aligns.
  Error launch(Gemm const& gemm, void* workspace, cudaStream_t stream) const {
    Gemm const oriented = T::orient(gemm);
    Queue const queue{stream, options_.dependent_launch != 0};
    if constexpr (T::kGrouped) {
      Groups<T, Parts> const described = groups(oriented, workspace);
      FP8GEMM_TRY(described.fill(queue));
      return run(described.arguments(), oriented, workspace, queue);
    } else {
      return run(arguments(oriented), oriented, workspace, queue);
    }
  }

 private:
  Groups<T, Parts> groups(Gemm const& gemm, void* workspace) const {
    return {arguments(gemm), gemm, workspace, cutlass_bytes_};
  }

  static Error run(typename Kernel::Arguments const& all, Gemm const& gemm, void* workspace,
                   Queue queue) {
    FP8GEMM_TRY(describe(Kernel::initialize_workspace(all, workspace, queue.stream)));
    typename Kernel::Params params = Kernel::to_underlying_arguments(all, workspace);
    if constexpr (Tags::Arch::kMinComputeCapability >= 100) keep_descriptors_inside(params, gemm);
    using Adapter = cutlass::gemm::device::GemmUniversalAdapter<Kernel>;
    return describe(Adapter::run(params, queue.stream, nullptr, queue.overlap));
  }

  // CUTLASS does this itself from 4.4 on, but only for drivers before 13.2. A group may be small
  // in any tensor.
  static void keep_descriptors_inside(typename Kernel::Params& params, Gemm const& gemm) {
    auto const keep = [](auto const& copy, int64_t extent) {
      keep_inside(const_cast<cute::TmaDescriptor*>(copy.get_tma_descriptor()),
                  T::kGrouped ? 0 : extent);
    };
    auto const extent = [&](Operand const& operand, int bits) {
      return extent_of(gemm.batches, operand.batch_stride, operand.rows, operand.pitch,
                       gemm.k * bits / 8);
    };
    keep(params.mainloop.tma_load_a, extent(gemm.a, kBits<typename T::ElementA>));
    keep(params.mainloop.tma_load_b, extent(gemm.b, kBits<typename T::ElementB>));
    if constexpr (T::kMicroscaled) {
      keep(params.mainloop.tma_load_sfa, gemm.a.rows * (gemm.k / T::kMicroBlock));
      keep(params.mainloop.tma_load_sfb, gemm.b.rows * (gemm.k / T::kMicroBlock));
    }
    Output const& out = gemm.out;
    int64_t const last = (gemm.b.rows - 1) * out.column_stride;
    keep(params.epilogue.tma_store_d,
         sizeof(typename T::ElementOut) *
             extent_of(gemm.batches, out.batch_stride, gemm.a.rows, out.row_stride, last + 1));
  }

  // Of a grouped kernel's, all that is the same for every group.
  typename Kernel::Arguments arguments(Gemm const& gemm) const {
    typename Kernel::Arguments all{};
    if constexpr (T::kGrouped) {
      all.mode = cutlass::gemm::GemmUniversalMode::kGrouped;
      all.problem_shape.num_groups = gemm.batches;
    } else {
      all.mode = cutlass::gemm::GemmUniversalMode::kGemm;
      all.epilogue.thread = Parts::Visitors::arguments(gemm);
      Parts::describe_matrices(all, gemm, [](auto& field, auto value) { field = value; });
    }
    if constexpr (Tags::kPromotesByInterval) {
      all.mainloop.mma_promotion_interval = T::kTileK / 32;  // It cannot promote within a tile.
    }
    describe_order(all.scheduler);
    all.hw_info.device_id = options_.device;
    all.hw_info.sm_count = std::max<int>(options_.sm_count, T::kClusterM * T::kClusterN);
    return all;
  }

  void describe_order(typename Kernel::TileSchedulerArguments& scheduler) const {
    using Order = decltype(scheduler.raster_order);
    scheduler.raster_order = options_.raster == Raster::kAlongM ? Order::AlongM : Order::AlongN;
    // Before CUTLASS 4.4.0 the host picks one swizzle for all groups, whose sizes it cannot see.
    scheduler.max_swizzle_size = T::kGrouped ? 1 : options_.swizzle;
    if constexpr (T::kStreamK) {
      scheduler.reduction_mode = decltype(scheduler.reduction_mode)::Deterministic;
    }
  }

  Options options_;
  int64_t cutlass_bytes_;  // Its part of the workspace comes first.
};

}  // namespace fp8gemm::collective
