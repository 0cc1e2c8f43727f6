// Runs our visitor tree on the host, for every thread of every tile of a ragged product, with the
// division of a tile that the real collective has. It comes before the kernels' headers.
#include <cuda_bf16.h>

#include <cstdio>
#include <cute/atom/copy_traits_sm100.hpp>
#include <cutlass/epilogue/fusion/sm90_callbacks_tma_warpspecialized.hpp>
#include <vector>

#include "common/warp.cuh"
#include "epilogue/activation.cuh"

#pragma push_macro("__device__")
#define __device__ __location__(host) __location__(device)
#include "epilogue/evt.cuh"
#pragma pop_macro("__device__")

namespace replay {

using namespace cute;

// Its tensors are exactly as large as they have to be, so that the address sanitizer sees any read
// outside them. Only the second of two batches or groups is computed.
template <class T>
class Product {
 public:
  static constexpr int kTokens = 203, kChannels = 331, kEarlierTokens = T::kGrouped ? 37 : kTokens;
  static constexpr int kRows = T::kTransposed ? kChannels : kTokens;
  static constexpr int kColumns = T::kTransposed ? kTokens : kChannels;

  Product() {
    constexpr auto kFloat = fp8gemm::DataType::kFloat32;
    constexpr int64_t kStep = T::kGrouped ? 0 : kTokens;
    gemm_.a.scale = {by_token_.data(), kFloat, 1, 0, kStep};
    gemm_.b.scale = {by_channel_.data(), kFloat, 1, 0, kChannels};
    gemm_.bias = {bias_.data(), kFloat, 0, 1, kChannels};
    gemm_.addend = {addend_.data(), kChannels, 1, kStep * kChannels};
    gemm_.alpha = 1.0f, gemm_.beta = 2.0f;
    gemm_ = T::orient(gemm_);
  }

  // `places` has the output's coordinates of a thread's sums, and `store` is what nodes are given.
  template <bool kFromSource, int kFragment, class Places, class Store>
  void run_thread(Places const& places, Store const& store) {
    using Tree = fp8gemm::evt::Epilogue<T, T::kGrouped>;
    auto const arguments = Tree::arguments(gemm_, first_tokens_);
    typename Tree::ChannelVector scales(arguments.op_0, {}), biases(arguments.op_1, {});
    typename Tree::TokenVector tokens({{}, 0, 1.0f, 1.0f, first_tokens_}, {});  // All ones.
    fp8gemm::evt::Root<T, T::kGrouped> root;
    if constexpr (T::kTokenScaled) {
      tokens.params = arguments.op_2, root.params = arguments.op_3;
    } else {
      root.params = arguments.op_2;
    }
    auto const callbacks_of = [&](auto& node) {
      return node.template get_consumer_store_callbacks<kFromSource>(store);
    };
    auto scale = callbacks_of(scales), bias = callbacks_of(biases);
    auto token = callbacks_of(tokens);
    auto result = callbacks_of(root);
    scale.begin(), bias.begin(), token.begin();
    for (int step = 0; step < size<3>(places) * size<4>(places); ++step) {
      int const m = step % size<3>(places), n = step / size<3>(places);
      auto const own = places(_, _, _, m, n);
      scale.begin_loop(m, n), bias.begin_loop(m, n), token.begin_loop(m, n);
      for (int part = 0; part < size(own) / kFragment; ++part) {
        cutlass::Array<float, kFragment> sums;
        sums.fill(1.0f);
        auto const leaf = [&](auto& callbacks) { return callbacks.visit(sums, part, m, n); };
        auto const values = result.visit(sums, part, m, n, leaf(scale), leaf(bias), leaf(token));
        for (int i = 0; i < kFragment; ++i) {
          auto const [row, column] = own(part * kFragment + i);
          record(row, column, float(values[i]));
        }
      }
    }
  }

  // How many values are wrong, and how many are not made exactly once.
  void report() const {
    int const once = std::count(writes_.begin(), writes_.end(), 1);
    std::printf("%d %d\n", wrong_, int(writes_.size()) - once);
  }

 private:
  template <class Element = float>
  static std::vector<Element> numbers(int count, int period) {
    std::vector<Element> values(count);
    for (int i = 0; i < count; ++i) values[i] = Element(1 + i % period);
    return values;
  }

  void record(int row, int column, float value) {
    if (row >= kRows || column >= kColumns) return;
    ++writes_[row * kColumns + column];
    int const token = kEarlierTokens + (T::kTransposed ? column : row);
    int const channel = T::kTransposed ? row : column;
    float const scale = (T::kTokenScaled ? by_token_[token] : 1) * by_channel_[kChannels + channel];
    wrong_ +=
        value != scale + bias_[kChannels + channel] + 2 * addend_[token * kChannels + channel];
  }

  std::vector<float> by_token_ = numbers(kEarlierTokens + kTokens, 11);
  std::vector<float> by_channel_ = numbers(2 * kChannels, 13), bias_ = numbers(2 * kChannels, 17);
  std::vector<cutlass::bfloat16_t> addend_ =
      numbers<cutlass::bfloat16_t>((kEarlierTokens + kTokens) * kChannels, 19);
  std::vector<int> writes_ = std::vector<int>(kRows * kColumns);
  int32_t first_tokens_[2] = {0, kEarlierTokens};
  fp8gemm::Gemm gemm_{};
  int wrong_ = 0;
};

// What our nodes read of CUTLASS's arguments for a store.
template <class Step, class Copy, class Tile, class Own>
struct Store {
  tuple<int, int> problem_shape_mnkl, residue_tCcD;
  tuple<int, int, int, int> tile_coord_mnkl;
  Step epi_tile;
  Copy tiled_copy;
  Tile cD;
  Own tCcD;
  int thread_idx;
};

template <class T, class Epilogue, bool kFromSource, class TileShape, class Copy>
void walk_tiles(TileShape tile_shape, Copy copy) {
  using Step = typename Epilogue::EpilogueTile;
  Product<T> product;
  auto const sizes = make_shape(int(product.kRows), int(product.kColumns));
  auto const [down, across] = ceil_div(sizes, tile_shape);
  for (int index = 0; index < down * across; ++index) {
    int const m = index % down, n = index / down;
    auto const tile = local_tile(make_identity_tensor(sizes), tile_shape, make_coord(m, n));
    for (int thread = 0; thread < size(copy); ++thread) {
      auto const slice = copy.get_slice(thread);
      auto const steps = flat_divide(tile, Step{});
      auto const places = [&] {
        if constexpr (kFromSource) {
          return slice.partition_S(steps);
        } else {
          return slice.partition_D(steps);
        }
      }();
      auto const whole = make_coord_tensor(tile.layout());
      auto const own = make_coord_tensor(places.layout());
      Store<Step, Copy, decltype(whole), decltype(own)> const store{
          sizes, sizes - places(0), {m, n, 0, 1}, {}, copy, whole, own, thread};
      product.template run_thread<kFromSource, Epilogue::DispatchPolicy::FragmentSize>(places,
                                                                                       store);
    }
  }
  product.report();
}

// Threads get their sums from tensor memory.
template <class Spec, class Host, class Parts = typename Host::Parts>
void sm100_epilogue() {
  using Epilogue = typename Parts::Epilogue;
  using Mma = typename Parts::Mainloop::TiledMma;
  auto const shape = partition_shape_C(Mma{}, Shape<Int<Spec::kTileM>, Int<Spec::kTileN>>{});
  // Only types, since a host compiler cannot build the arithmetic of tensor memory's addresses.
  using Sums = decltype(Mma::make_fragment_C(shape)(make_coord(_, _), _0{}, _0{}));
  using Step = decltype(flat_divide(Sums{}, typename Epilogue::EpilogueTile{})(_, _, _0{}, _0{}));
  using Copy = decltype(make_tmem_copy(typename Epilogue::CopyOpT2R{}, Step{}));
  walk_tiles<fp8gemm::Oriented<Spec>, Epilogue, false>(
      take<0, 2>(typename Epilogue::CtaTileShape{}), Copy{});
}

// Threads have their sums as the MMA left them.
template <class Spec, class Host, class Parts = typename Host::Parts>
void sm120_epilogue() {
  using Epilogue = typename Parts::Epilogue;
  using Atom = Copy_Atom<typename Epilogue::CopyOpR2S, typename Spec::ElementOut>;
  auto const of_mma =
      make_tiled_copy_C_atom(typename Epilogue::CopyAtomC{}, typename Parts::Mainloop::TiledMma{});
  walk_tiles<fp8gemm::Oriented<Spec>, Epilogue, true>(Shape<Int<Spec::kTileM>, Int<Spec::kTileN>>{},
                                                      make_tiled_copy_S(Atom{}, of_mma));
}

}  // namespace replay
