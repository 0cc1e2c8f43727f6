// Puts a kernel together from CUTLASS 3 collectives. An architecture derives its tags from
// DefaultTags, adding Arch, kSharedBytes, MainloopSchedule, EpilogueSchedule and TileScheduler.
#pragma once

#include <cutlass/epilogue/collective/collective_builder.hpp>
#include <cutlass/gemm/collective/collective_builder.hpp>
#include <cutlass/gemm/group_array_problem_shape.hpp>
#include <cutlass/gemm/kernel/gemm_universal.hpp>

#include "common/dependent_launch.cuh"
#include "epilogue/evt.cuh"

namespace fp8gemm::collective {

struct DefaultTags {
  static constexpr bool kPromotesByInterval = false;
  template <class BuiltMainloop>
  using Mainloop = BuiltMainloop;
};

// Strides known only at run time make a mainloop load scales by cp.async, from any address.
template <int kBlockRows>
CUTLASS_HOST_DEVICE auto block_scale_layout(Operand const& operand, Gemm const& gemm) {
  using namespace cute;
  constexpr int kRows = kBlockRows != 0 ? kBlockRows : 1;
  View const& scale = operand.block_scale;
  int const row_blocks = ceil_div(operand.rows, Int<kRows>{}),
            k_blocks = ceil_div(gemm.k, Int<kScaleBlock>{});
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

template <class Element>
constexpr int kBits = cutlass::sizeof_bits<Element>::value;

// CUTLASS's own waits for the preceding kernel miss some warps, such as those that load block
// scales or the sizes of groups. So every thread waits before CUTLASS's code begins.
template <class Kernel>
struct Chained : Kernel {
  CUTLASS_DEVICE void operator()(typename Kernel::Params const& params, char* shared) {
    wait_for_preceding_kernel();
    release_following_kernel();
    Kernel::operator()(params, shared);
  }
};

template <class T, class Tags>
class Parts {
  // CUTLASS takes a pointer for a layout that differs from group to group.
  template <class Layout>
  using PerGroup = std::conditional_t<T::kGrouped, Layout*, Layout>;

  using ElementA = typename T::ElementA;
  using ElementB = typename T::ElementB;
  using ElementOut = typename T::ElementOut;
  using RowMajor = PerGroup<cutlass::layout::RowMajor>;
  using ColumnMajor = PerGroup<cutlass::layout::ColumnMajor>;
  using TileShape = cute::Shape<cute::Int<T::kTileM>, cute::Int<T::kTileN>, cute::Int<T::kTileK>>;
  using ClusterShape = cute::Shape<cute::Int<T::kClusterM>, cute::Int<T::kClusterN>, cute::_1>;
  using OutLayout = std::conditional_t<T::kTransposed, ColumnMajor, RowMajor>;
  static constexpr int kOutAlignment = 16 / sizeof(ElementOut);

  using OperatorClass =
      std::conditional_t<T::kMicroscaled, cutlass::arch::OpClassBlockScaledTensorOp,
                         cutlass::arch::OpClassTensorOp>;

  // Unless both are FP4, TMA spreads narrow values out to a byte each, and only in runs of 128.
  template <class Element>
  static constexpr int kAlignment = kBits<Element> == 8                      ? 16
                                    : kBits<ElementA> + kBits<ElementB> == 8 ? 32
                                                                             : 128;
  template <class Element>
  using OperandType =
      std::conditional_t<T::kMicroscaled, Microscaled<Element, T::kMicroBlock>, Element>;
  template <class Layout, int kBlockRows>
  using OperandLayout = std::conditional_t<
      T::kBlockScaled,
      cute::tuple<Layout, PerGroup<decltype(block_scale_layout<kBlockRows>({}, {}))>>, Layout>;

 public:
  using Visitors = evt::Epilogue<T, T::kGrouped>;
  // The source operand is void: the tree reads the addend itself, and only when beta asks.
  using Epilogue = typename cutlass::epilogue::collective::CollectiveBuilder<
      typename Tags::Arch, OperatorClass, TileShape, ClusterShape,
      cutlass::epilogue::collective::EpilogueTileAuto, float, float, void, OutLayout, kOutAlignment,
      ElementOut, OutLayout, kOutAlignment, typename Tags::EpilogueSchedule,
      typename Visitors::Tree>::CollectiveOp;

  using BuiltMainloop = typename cutlass::gemm::collective::CollectiveBuilder<
      typename Tags::Arch, OperatorClass, OperandType<ElementA>,
      OperandLayout<RowMajor, T::kBlockRowsA>, kAlignment<ElementA>, OperandType<ElementB>,
      OperandLayout<ColumnMajor, T::kBlockRowsB>, kAlignment<ElementB>, float, TileShape,
      ClusterShape,
      cutlass::gemm::collective::StageCountAutoCarveout<sizeof(typename Epilogue::SharedStorage)>,
      typename Tags::MainloopSchedule>::CollectiveOp;
  using Mainloop = typename Tags::template Mainloop<BuiltMainloop>;

  using ProblemShape =
      std::conditional_t<T::kGrouped, cutlass::gemm::GroupProblemShape<cute::Shape<int, int, int>>,
                         cute::Shape<int, int, int, int>>;
  using Kernel = Chained<cutlass::gemm::kernel::GemmUniversal<
      ProblemShape, Mainloop, Epilogue,
      std::conditional_t<T::kGrouped, void, typename Tags::TileScheduler>>>;
  static_assert(Kernel::SharedStorageSize <= Tags::kSharedBytes,
                "The tile needs more shared memory than this architecture has.");

  // Calls set(field, value) for each of the arguments that say where a product's matrices lie. In a
  // grouped kernel, each of those fields is an array.
  template <class Arguments, class Set>
  CUTLASS_HOST_DEVICE static void describe_matrices(Arguments& all, Gemm const& gemm, Set set) {
    auto& mainloop = all.mainloop;
    Operand const &a = gemm.a, &b = gemm.b;
    auto const sizes = cute::make_shape(int(a.rows), int(b.rows), int(gemm.k));
    if constexpr (T::kGrouped) {
      set(all.problem_shape.problem_shapes, sizes);
    } else {
      set(all.problem_shape, cute::append(sizes, int(gemm.batches)));
    }
    set(mainloop.ptr_A, static_cast<ElementA const*>(a.data));
    set(mainloop.ptr_B, static_cast<ElementB const*>(b.data));
    set(mainloop.dA, strides(a.pitch * 8 / kBits<ElementA>, cute::_1{}, a.batch_stride));
    set(mainloop.dB, strides(b.pitch * 8 / kBits<ElementB>, cute::_1{}, b.batch_stride));
    if constexpr (T::kBlockScaled) {
      set(mainloop.ptr_SFA, static_cast<float const*>(a.block_scale.data));
      set(mainloop.ptr_SFB, static_cast<float const*>(b.block_scale.data));
      set(mainloop.layout_SFA, block_scale_layout<T::kBlockRowsA>(a, gemm));
      set(mainloop.layout_SFB, block_scale_layout<T::kBlockRowsB>(b, gemm));
    } else if constexpr (T::kMicroscaled) {
      using Swizzle = typename Mainloop::Sm1xxBlkScaledConfig;
      using Scale = typename Mainloop::ElementSF;
      set(mainloop.ptr_SFA, static_cast<Scale const*>(a.block_scale.data));
      set(mainloop.ptr_SFB, static_cast<Scale const*>(b.block_scale.data));
      set(mainloop.layout_SFA, Swizzle::tile_atom_to_shape_SFA(cute::append(sizes, 1)));
      set(mainloop.layout_SFB, Swizzle::tile_atom_to_shape_SFB(cute::append(sizes, 1)));
    }
    Output const& out = gemm.out;
    set(all.epilogue.ptr_D, static_cast<ElementOut*>(out.data));
    if constexpr (T::kTransposed) {
      set(all.epilogue.dD, strides(cute::_1{}, out.column_stride, out.batch_stride));
    } else {
      set(all.epilogue.dD, strides(out.row_stride, cute::_1{}, out.batch_stride));
    }
  }

 private:
  template <class Down, class Across>
  CUTLASS_HOST_DEVICE static auto strides(Down down, Across across, int64_t batch_stride) {
    return cute::make_stride(down, across,
                             cute::conditional_return<T::kGrouped>(cute::_0{}, batch_stride));
  }
};

}  // namespace fp8gemm::collective
