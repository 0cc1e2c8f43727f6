// A kernel family built from CUTLASS 3 collectives. An architecture derives its tags from
// DefaultTags, adding Arch, kSharedBytes, MainloopSchedule, EpilogueSchedule and TileScheduler.
#pragma once

#include <cutlass/gemm/device/gemm_universal_adapter.h>

#include <cutlass/epilogue/collective/collective_builder.hpp>
#include <cutlass/gemm/collective/collective_builder.hpp>
#include <cutlass/gemm/kernel/gemm_universal.hpp>

#include "common/driver.cuh"
#include "common/small_tensors.h"
#include "epilogue/evt.cuh"

namespace fp8gemm {

inline Error describe(cutlass::Status status) {
  if (status == cutlass::Status::kSuccess) return nullptr;
  Error const cause = describe(cudaGetLastError());
  return cause != nullptr ? cause : cutlassGetStatusString(status);
}

struct DefaultTags {
  static constexpr bool kWaitsForPrecedingKernel = false;  // In every warp that reads memory.
  static constexpr bool kPromotesByInterval = false;
  template <class BuiltMainloop>
  using Mainloop = BuiltMainloop;
};

// Strides known only at run time make a mainloop load scales by cp.async, from any address.
template <int kBlockRows>
auto block_scale_layout(Operand const& operand, Gemm const& gemm) {
  using namespace cute;
  constexpr int kRows = std::max(kBlockRows, 1);
  View const& scale = operand.block_scale;
  int const row_blocks = ceil_div(operand.rows, kRows), k_blocks = ceil_div(gemm.k, kScaleBlock);
  return make_layout(make_shape(make_shape(Int<kRows>{}, row_blocks),
                                make_shape(Int<kScaleBlock>{}, k_blocks), int(gemm.batches)),
                     make_stride(make_stride(_0{}, scale.row_stride),
                                 make_stride(_0{}, scale.column_stride), scale.batch_stride));
}

// What CUTLASS calls an element together with its microscale.
template <class Element, int kMicroBlock>
using Microscaled = cute::tuple<
    Element, std::conditional_t<kMicroBlock == 16, cutlass::float_ue4m3_t, cutlass::float_ue8m0_t>,
    cute::Int<kMicroBlock>>;

template <class T, class Tags>
class CollectiveGemm {
  using ElementA = typename T::ElementA;
  using ElementB = typename T::ElementB;
  using ElementOut = typename T::ElementOut;
  using RowMajor = cutlass::layout::RowMajor;
  using ColumnMajor = cutlass::layout::ColumnMajor;
  using TileShape = cute::Shape<cute::Int<T::kTileM>, cute::Int<T::kTileN>, cute::Int<T::kTileK>>;
  using ClusterShape = cute::Shape<cute::Int<T::kClusterM>, cute::Int<T::kClusterN>, cute::_1>;
  using OutLayout = std::conditional_t<T::kTransposed, ColumnMajor, RowMajor>;
  static constexpr int kOutAlignment = 16 / sizeof(ElementOut);

  using OperatorClass =
      std::conditional_t<T::kMicroscaled, cutlass::arch::OpClassBlockScaledTensorOp,
                         cutlass::arch::OpClassTensorOp>;

  template <class Element>
  static constexpr int kPerByte = 8 / cutlass::sizeof_bits<Element>::value;
  // Beside FP8, TMA spreads FP4 out to a byte each, which it does only for runs of 128.
  template <class Element>
  static constexpr int kAlignment = kPerByte<Element> == 1                     ? 16
                                    : kPerByte<ElementA> == kPerByte<ElementB> ? 32
                                                                               : 128;
  template <class Element>
  using OperandType =
      std::conditional_t<T::kMicroscaled, Microscaled<Element, T::kMicroBlock>, Element>;
  template <class Layout, int kBlockRows>
  using OperandLayout =
      std::conditional_t<T::kBlockScaled,
                         cute::tuple<Layout, decltype(block_scale_layout<kBlockRows>({}, {}))>,
                         Layout>;

  // The source operand is void: the tree reads the addend itself, and only when beta asks.
  using Epilogue = typename cutlass::epilogue::collective::CollectiveBuilder<
      typename Tags::Arch, OperatorClass, TileShape, ClusterShape,
      cutlass::epilogue::collective::EpilogueTileAuto, float, float, void, OutLayout, kOutAlignment,
      ElementOut, OutLayout, kOutAlignment, typename Tags::EpilogueSchedule,
      typename evt::Epilogue<T>::Tree>::CollectiveOp;

  using BuiltMainloop = typename cutlass::gemm::collective::CollectiveBuilder<
      typename Tags::Arch, OperatorClass, OperandType<ElementA>,
      OperandLayout<RowMajor, T::kBlockRowsA>, kAlignment<ElementA>, OperandType<ElementB>,
      OperandLayout<ColumnMajor, T::kBlockRowsB>, kAlignment<ElementB>, float, TileShape,
      ClusterShape,
      cutlass::gemm::collective::StageCountAutoCarveout<sizeof(typename Epilogue::SharedStorage)>,
      typename Tags::MainloopSchedule>::CollectiveOp;

 public:
  using Mainloop = typename Tags::template Mainloop<BuiltMainloop>;
  using Kernel = cutlass::gemm::kernel::GemmUniversal<cute::Shape<int, int, int, int>, Mainloop,
                                                      Epilogue, typename Tags::TileScheduler>;
  static_assert(Kernel::SharedStorageSize <= Tags::kSharedBytes,
                "The tile needs more shared memory than this architecture has.");

  using Arguments = Gemm;

  Error plan(Gemm const& gemm, Options const& options, int64_t& workspace) {
    options_ = options;
    FP8GEMM_TRY(cudaFuncSetAttribute(cutlass::device_kernel<Kernel>,
                                     cudaFuncAttributeMaxDynamicSharedMemorySize,
                                     Kernel::SharedStorageSize));
    workspace = Kernel::get_workspace_size(arguments(T::orient(gemm)));
    return nullptr;
  }

  // Kernel::can_implement is not asked: it takes K and N for the pitches, which the caller aligns.
  Error launch(Gemm const& gemm, void* workspace, cudaStream_t stream) const {
    Gemm const oriented = T::orient(gemm);
    typename Kernel::Arguments const described = arguments(oriented);
    FP8GEMM_TRY(Kernel::initialize_workspace(described, workspace, stream));
    typename Kernel::Params params = Kernel::to_underlying_arguments(described, workspace);
    if constexpr (Tags::Arch::kMinComputeCapability >= 100)
      keep_descriptors_inside(params, oriented);
    bool const overlap = Tags::kWaitsForPrecedingKernel && options_.dependent_launch;
    return describe(
        cutlass::gemm::device::GemmUniversalAdapter<Kernel>::run(params, stream, nullptr, overlap));
  }

 private:
  // CUTLASS does this itself from 4.4 on, but only for drivers before 13.2.
  static void keep_descriptors_inside(typename Kernel::Params& params, Gemm const& gemm) {
    auto const keep = [](auto const& copy, int64_t extent) {
      keep_inside(const_cast<cute::TmaDescriptor*>(copy.get_tma_descriptor()), extent);
    };
    auto const extent = [&](Operand const& operand, int per_byte) {
      return extent_of(gemm.batches, operand.batch_stride, operand.rows, operand.pitch,
                       gemm.k / per_byte);
    };
    keep(params.mainloop.tma_load_a, extent(gemm.a, kPerByte<ElementA>));
    keep(params.mainloop.tma_load_b, extent(gemm.b, kPerByte<ElementB>));
    if constexpr (T::kMicroscaled) {
      keep(params.mainloop.tma_load_sfa, gemm.a.rows * (gemm.k / T::kMicroBlock));
      keep(params.mainloop.tma_load_sfb, gemm.b.rows * (gemm.k / T::kMicroBlock));
    }
    Output const& out = gemm.out;
    int64_t const last = (gemm.b.rows - 1) * out.column_stride;
    keep(params.epilogue.tma_store_d,
         sizeof(ElementOut) *
             extent_of(gemm.batches, out.batch_stride, gemm.a.rows, out.row_stride, last + 1));
  }

  typename Kernel::Arguments arguments(Gemm const& gemm) const {
    typename Kernel::Arguments all{};
    all.mode = cutlass::gemm::GemmUniversalMode::kGemm;
    all.problem_shape = {int(gemm.a.rows), int(gemm.b.rows), int(gemm.k), int(gemm.batches)};
    describe_operands(all.mainloop, gemm);
    describe_output(all.epilogue, gemm);
    describe_order(all.scheduler);
    all.hw_info.device_id = options_.device;
    all.hw_info.sm_count = std::max<int>(options_.sm_count, T::kClusterM * T::kClusterN);
    return all;
  }

  static void describe_operands(typename Mainloop::Arguments& mainloop, Gemm const& gemm) {
    mainloop.ptr_A = static_cast<ElementA const*>(gemm.a.data);
    mainloop.ptr_B = static_cast<ElementB const*>(gemm.b.data);
    mainloop.dA = {gemm.a.pitch * kPerByte<ElementA>, {}, gemm.a.batch_stride};
    mainloop.dB = {gemm.b.pitch * kPerByte<ElementB>, {}, gemm.b.batch_stride};
    if constexpr (T::kBlockScaled) {
      mainloop.ptr_SFA = static_cast<float const*>(gemm.a.block_scale.data);
      mainloop.ptr_SFB = static_cast<float const*>(gemm.b.block_scale.data);
      mainloop.layout_SFA = block_scale_layout<T::kBlockRowsA>(gemm.a, gemm);
      mainloop.layout_SFB = block_scale_layout<T::kBlockRowsB>(gemm.b, gemm);
    } else if constexpr (T::kMicroscaled) {
      using Swizzle = typename Mainloop::Sm1xxBlkScaledConfig;
      auto const shape = cute::make_shape(int(gemm.a.rows), int(gemm.b.rows), int(gemm.k), 1);
      mainloop.ptr_SFA = static_cast<decltype(mainloop.ptr_SFA)>(gemm.a.block_scale.data);
      mainloop.ptr_SFB = static_cast<decltype(mainloop.ptr_SFB)>(gemm.b.block_scale.data);
      mainloop.layout_SFA = Swizzle::tile_atom_to_shape_SFA(shape);
      mainloop.layout_SFB = Swizzle::tile_atom_to_shape_SFB(shape);
    } else if constexpr (Tags::kPromotesByInterval) {
      mainloop.mma_promotion_interval = T::kTileK / 32;  // It cannot promote within a tile.
    }
  }

  static void describe_output(typename Epilogue::Arguments& epilogue, Gemm const& gemm) {
    Output const& out = gemm.out;
    epilogue.thread = evt::Epilogue<T>::arguments(gemm);
    epilogue.ptr_D = static_cast<ElementOut*>(out.data);
    if constexpr (T::kTransposed) {
      epilogue.dD = {{}, out.column_stride, out.batch_stride};
    } else {
      epilogue.dD = {out.row_stride, {}, out.batch_stride};
    }
  }

  void describe_order(typename Kernel::TileSchedulerArguments& scheduler) const {
    using Order = decltype(scheduler.raster_order);
    scheduler.raster_order = options_.raster == Raster::kAlongM ? Order::AlongM : Order::AlongN;
    scheduler.max_swizzle_size = options_.swizzle;
    if constexpr (T::kStreamK) {
      scheduler.reduction_mode = decltype(scheduler.reduction_mode)::Deterministic;
    }
  }

  Options options_;
};

}  // namespace fp8gemm
