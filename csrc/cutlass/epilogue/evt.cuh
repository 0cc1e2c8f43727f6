// Runs an epilogue's chain as the root of a CUTLASS visitor tree, whose leaves fetch its vectors.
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
  int32_t const* starts = nullptr;  // Where each batch's part of the vector begins, for kInParts.
};

// A leaf: a vector along the tile's M (0) or N (1) axis, times a factor.
template <int kAxis, bool kInParts = false>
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
      int const start = place.first[kAxis] + (kInParts ? vector.starts[place.batch] : 0);
      int64_t const first = place.batch * vector.view.batch_stride + start * vector.stride;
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

struct RootArguments {
  Gemm gemm;
  int32_t const* first_tokens;  // Of each group, for kGroupsApart.
};

// The root: runs the chain on a fragment of sums, and rounds. FP8 saturates.
template <class T, bool kGroupsApart>
struct Root : Node<RootArguments> {
  using Node::Node;
  using Element = typename T::ElementOut;

  template <int kSize, class AddendAt>
  struct Site {
    using Values = cutlass::Array<float, kSize>;
    Values& values;
    Values const &token_scales, &scales, &biases;
    AddendAt addend_at;

    template <class Function>
    CUTLASS_DEVICE void with_token_scale(Function function) {
      by_index([&](int i) { function(values[i], token_scales[i]); });
    }
    template <class Function>
    CUTLASS_DEVICE void with_channel(Function function) {
      by_index([&](int i) { function(values[i], scales[i], biases[i]); });
    }
    template <class Function>
    CUTLASS_DEVICE void with_addend(Function function) {
      by_index([&](int i) { function(values[i], addend_at(i)); });
    }
    template <class Function>
    CUTLASS_DEVICE void for_each(Function function) {
      by_index([&](int i) { function(values[i]); });
    }
    template <class Function>
    CUTLASS_DEVICE static void by_index(Function function) {
#pragma unroll
      for (int i = 0; i < kSize; ++i) function(i);
    }
  };

  template <class Place>
  struct Callbacks : fusion::EmptyConsumerStoreCallbacks {
    Gemm const& gemm;
    Place place;

    template <int kSize, class Values = cutlass::Array<float, kSize>>
    CUTLASS_DEVICE auto visit(cutlass::Array<float, kSize> values, int fragment, int m, int n,
                              Values const& scales, Values const& biases,
                              Values const& token_scales = {}) {
      auto const addend_at = [&](int i) {
        auto const offset = place.offsets(cute::_, cute::_, cute::_, m, n)(fragment * kSize + i);
        return addend(cute::get<0>(offset), cute::get<1>(offset));
      };
      T::Epilogue::run_all(
          gemm, Site<kSize, decltype(addend_at)>{values, token_scales, scales, biases, addend_at});
      return cutlass::NumericArrayConverter<Element, float, kSize>()(values);
    }

    CUTLASS_DEVICE float addend(int m, int n) const {
      if (m >= place.left[0] || n >= place.left[1]) return 0.0f;
      Output const& addend = gemm.addend;
      return static_cast<float>(static_cast<Element const*>(
          addend
              .data)[place.batch * addend.batch_stride + (place.first[0] + m) * addend.row_stride +
                     (place.first[1] + n) * addend.column_stride]);
    }
  };

  template <bool kReferenceSource, class StoreArguments>
  CUTLASS_DEVICE auto get_consumer_store_callbacks(StoreArguments const& arguments) {
    auto place = place_of(arguments);
    if constexpr (kGroupsApart) place.first[T::kTransposed] += params.first_tokens[place.batch];
    return Callbacks<decltype(place)>{{}, params.gemm, place};
  }
};

// With kGroupsApart, the kernel numbers each group's tokens from zero.
template <class T, bool kGroupsApart = false>
struct Epilogue {
  using TokenVector = Vector<T::kTransposed ? 1 : 0, kGroupsApart>;
  using ChannelVector = Vector<T::kTransposed ? 0 : 1>;
  template <class... TokenLeaf>
  using TreeWith =
      fusion::Sm90EVT<Root<T, kGroupsApart>, ChannelVector, ChannelVector, TokenLeaf...>;
  using Tree = std::conditional_t<T::kTokenScaled, TreeWith<TokenVector>, TreeWith<>>;

  // A tree's arguments are its children's, then its own.
  static typename Tree::Arguments arguments(Gemm const& gemm,
                                            int32_t const* first_tokens = nullptr) {
    View const &tokens = T::tokens(gemm).scale, &channels = T::channels(gemm).scale;
    VectorArguments const scale{channels, channels.row_stride, 1.0f, gemm.alpha};
    VectorArguments const bias{gemm.bias, T::bias_stride(gemm), 0.0f, 1.0f};
    if constexpr (T::kTokenScaled) {
      return {
          scale, bias, {tokens, tokens.row_stride, 1.0f, 1.0f, first_tokens}, {gemm, first_tokens}};
    } else {
      return {scale, bias, {gemm, first_tokens}};
    }
  }
};

}  // namespace fp8gemm::evt
