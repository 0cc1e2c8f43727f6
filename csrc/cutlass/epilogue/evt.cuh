// The epilogue visitor tree that the collective families of all architectures share:
//
//   out = cast(result_scale * (sums * token_scale * (alpha * channel_scale) + bias + beta * out))
//
// The stock broadcast nodes fix types and strides at compile time, which would multiply the number
// of kernels. The nodes here take them at run time and read straight into registers.
#pragma once

#include <cute/tensor.hpp>
#include <cutlass/epilogue/fusion/sm90_callbacks_tma_warpspecialized.hpp>

#include "common/spec.h"
#include "common/view.cuh"

namespace fp8gemm::evt {

namespace fusion = cutlass::epilogue::fusion;

// The parts of a node's interface that none of ours uses.
template <class Arguments_>
struct Node {
  using Arguments = Arguments_;
  using Params = Arguments_;
  struct SharedStorage {};

  template <class Shape>
  static Params to_underlying_arguments(Shape const&, Arguments const& arguments, void*) {
    return arguments;
  }
  template <class Shape>
  static bool can_implement(Shape const&, Arguments const&) {
    return true;
  }
  template <class Shape>
  static size_t get_workspace_size(Shape const&, Arguments const&) {
    return 0;
  }
  template <class Shape>
  static cutlass::Status initialize_workspace(Shape const&, Arguments const&, void*, cudaStream_t,
                                              cutlass::CudaHostAdapter* = nullptr) {
    return cutlass::Status::kSuccess;
  }

  Node() = default;
  CUTLASS_HOST_DEVICE Node(Params const& params, SharedStorage const&) : params(params) {}

  CUTLASS_DEVICE bool is_producer_load_needed() const { return false; }
  CUTLASS_DEVICE bool is_C_load_needed() const { return false; }
  template <class LoadArguments>
  CUTLASS_DEVICE auto get_producer_load_callbacks(LoadArguments const&) {
    return fusion::EmptyProducerLoadCallbacks{};
  }

  Params params;
};

// Where in the output a thread's values lie.
template <class Offsets>
struct ThreadPlace {
  Offsets offsets;  // (CPY, CPY_M, CPY_N, EPI_M, EPI_N) -> (m, n) from the thread's first value
  int first[2], left[2];
  int batch;
};

template <class StoreArguments>
CUTLASS_DEVICE auto place_of(StoreArguments const& arguments) {
  using cute::get;
  int const left_m = get<0>(arguments.residue_tCcD), left_n = get<1>(arguments.residue_tCcD);
  return ThreadPlace<decltype(arguments.tCcD)>{arguments.tCcD,
                                               {get<0>(arguments.problem_shape_mnkl) - left_m,
                                                get<1>(arguments.problem_shape_mnkl) - left_n},
                                               {left_m, left_n},
                                               int(get<3>(arguments.tile_coord_mnkl))};
}

struct VectorArguments {
  View view;
  int64_t stride;
  float absent;  // The value of every element of an empty view.
  float factor;
};

// A leaf: a vector along the tile's M (0) or N (1) axis, times a factor.
template <int kAxis>
struct Vector : Node<VectorArguments> {
  using Node::Node;

  template <class Place, class Registers>
  struct Callbacks : fusion::EmptyConsumerStoreCallbacks {
    VectorArguments const& vector;
    Place place;
    Registers registers;  // Shaped like place.offsets, with stride zero across the other axis.

    // A few values are fetched at the start. Many would not fit in registers, and come step by
    // step.
    static constexpr bool kFetchAtOnce = cute::cosize(typename Registers::layout_type{}) <= 16;

    CUTLASS_DEVICE void begin() {
      if constexpr (kFetchAtOnce) fetch(registers, place.offsets);
    }

    CUTLASS_DEVICE void begin_loop(int m, int n) {
      using cute::_;
      if constexpr (!kFetchAtOnce) fetch(registers(_, _, _, m, n), place.offsets(_, _, _, m, n));
    }

    template <class Part, class Offsets>
    CUTLASS_DEVICE void fetch(Part&& part, Offsets const& all_offsets) const {
      auto distinct = cute::filter_zeros(part);
      auto const offsets = cute::filter_zeros(all_offsets, part.stride());
      int64_t const first =
          place.batch * vector.view.batch_stride + place.first[kAxis] * vector.stride;
      float values[cute::size(decltype(distinct.layout()){})];
      gather(vector.view, vector.absent, values, [&](int i) {
        int const offset = cute::get<kAxis>(offsets(i));
        return offset < place.left[kAxis] ? first + offset * vector.stride : -1;
      });
#pragma unroll
      for (int i = 0; i < cute::size(distinct); ++i) distinct(i) = vector.factor * values[i];
    }

    template <class Sum, int kSize>
    CUTLASS_DEVICE auto visit(cutlass::Array<Sum, kSize> const&, int fragment, int m, int n) {
      cutlass::Array<float, kSize> values;
#pragma unroll
      for (int i = 0; i < kSize; ++i) {
        values[i] = registers(cute::_, cute::_, cute::_, m, n)(fragment * kSize + i);
      }
      return values;
    }
  };

  template <bool kReferenceSource, class StoreArguments>
  CUTLASS_DEVICE auto get_consumer_store_callbacks(StoreArguments const& arguments) {
    using Broadcast = cute::Stride<cute::Int<kAxis == 0>, cute::Int<kAxis == 1>>;
    auto const tile = cute::make_tensor(static_cast<float const*>(nullptr),
                                        cute::shape(arguments.cD), Broadcast{});
    auto registers =
        cute::make_tensor_like<float>(fusion::sm90_partition_for_epilogue<kReferenceSource>(
            tile, arguments.epi_tile, arguments.tiled_copy, arguments.thread_idx));
    auto const place = place_of(arguments);
    return Callbacks<decltype(place), decltype(registers)>{{}, params, place, registers};
  }
};

struct FinishArguments {
  Output out;
  float beta;
  float const* result_scale;
};

// The root: adds the old output, applies the result scale, and rounds. FP8 saturates.
template <class Element>
struct Finish : Node<FinishArguments> {
  using Node::Node;

  template <class Place>
  struct Callbacks : fusion::EmptyConsumerStoreCallbacks {
    FinishArguments const& finish;
    Place place;

    template <class Sum, int kSize>
    CUTLASS_DEVICE auto visit(cutlass::Array<Sum, kSize> const&, int fragment, int m, int n,
                              cutlass::Array<float, kSize> values) {
      if (finish.beta != 0.0f) {
        auto const offsets = place.offsets(cute::_, cute::_, cute::_, m, n);
#pragma unroll
        for (int i = 0; i < kSize; ++i) {
          auto const offset = offsets(fragment * kSize + i);
          values[i] = fmaf(finish.beta, old(cute::get<0>(offset), cute::get<1>(offset)), values[i]);
        }
      }
      if (sizeof(Element) == 1 && finish.result_scale != nullptr)
        values = values * *finish.result_scale;
      return cutlass::NumericArrayConverter<Element, float, kSize>()(values);
    }

    CUTLASS_DEVICE float old(int m, int n) const {
      if (m >= place.left[0] || n >= place.left[1]) return 0.0f;
      Output const& out = finish.out;
      return static_cast<float>(static_cast<Element const*>(
          out.data)[place.batch * out.batch_stride + (place.first[0] + m) * out.row_stride +
                    (place.first[1] + n) * out.column_stride]);
    }
  };

  template <bool kReferenceSource, class StoreArguments>
  CUTLASS_DEVICE auto get_consumer_store_callbacks(StoreArguments const& arguments) {
    auto const place = place_of(arguments);
    return Callbacks<decltype(place)>{{}, params, place};
  }
};

template <template <class> class Function>
using Compute =
    fusion::Sm90Compute<Function, float, float, cutlass::FloatRoundStyle::round_to_nearest>;

// The mainloop applies block scales.
template <class T>
struct ScaledEpilogue {
  using TokenVector = Vector<T::kTransposed ? 1 : 0>;
  using ChannelVector = Vector<T::kTransposed ? 0 : 1>;
  using TokenScaled = std::conditional_t<
      T::kBlockScaled, fusion::Sm90AccFetch,
      fusion::Sm90EVT<Compute<cutlass::multiplies>, fusion::Sm90AccFetch, TokenVector>>;
  using Biased = fusion::Sm90EVT<Compute<cutlass::homogeneous_multiply_add>, TokenScaled,
                                 ChannelVector, ChannelVector>;
  using Tree = fusion::Sm90EVT<Finish<typename T::ElementOut>, Biased>;

  // A tree's arguments are its children's, then its own.
  static typename Tree::Arguments arguments(Gemm const& gemm) {
    View const& tokens = T::tokens(gemm).scale;
    View const channels = T::kBlockScaled ? View{} : T::channels(gemm).scale;
    VectorArguments const token_scale{tokens, tokens.row_stride, 1.0f, 1.0f};
    VectorArguments const channel_scale{channels, channels.row_stride, 1.0f, gemm.alpha};
    VectorArguments const bias{gemm.bias, T::bias_stride(gemm), 0.0f, 1.0f};
    FinishArguments const finish{gemm.out, gemm.beta, gemm.result_scale};
    typename TokenScaled::Arguments token_scaled{};
    if constexpr (!T::kBlockScaled) token_scaled = {{}, token_scale, {}};
    typename Biased::Arguments const biased{token_scaled, channel_scale, bias, {}};
    return {biased, finish};
  }
};

}  // namespace fp8gemm::evt
