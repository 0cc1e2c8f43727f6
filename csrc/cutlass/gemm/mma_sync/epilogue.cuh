// The epilogue: runs the shared visitor tree over a tile's sums, and stores whole 16-byte units.
#pragma once

#include "common/barrier.cuh"
#include "epilogue/evt.cuh"
#include "gemm/mma_sync/traits.cuh"
#include "scheduler/groups.cuh"

namespace fp8gemm::mma_sync {

// The tree, with its arguments.
template <class T>
class Visitor {
 public:
  Visitor(Gemm const& gemm)
      : tree_(Tree::to_underlying_arguments(cute::Shape<int, int, int, int>{},
                                            evt::Epilogue<T>::arguments(gemm), nullptr)) {}

  // Calls use(pair, row, column, results) for each pair of neighbouring sums.
  template <class Sums, class Use>
  CUTLASS_DEVICE void visit(Gemm const& gemm, Tile const& tile, Sums& sums, Use use) const {
    using namespace cute;
    typename T::Mma const mma;
    typename T::TileShape const shape;  // The whole tile is one step of the tree.
    auto const copy = make_tiled_copy_C(Copy_Atom<UniversalCopy<float>, float>{}, mma);
    auto const thread = copy.get_slice(threadIdx.x);
    Tensor coordinates = make_identity_tensor(shape);
    Tensor places = thread.partition_S(flat_divide(coordinates, shape));
    Tensor values = thread.retile_S(sums);

    // The tree finds a thread's place from what is left of the problem, not from the tile's number.
    auto const problem = make_shape(tile.m_end, tile.n_end, tile.k_end, int(gemm.batches));
    int const rows = tile.m_end - tile.m, columns = tile.n_end - tile.n;
    evt::fusion::ConsumerStoreArgs const arguments(
        problem, shape, make_coord(0, 0, _, tile.batch), mma, shape, copy, coordinates,
        make_coord(rows, columns), make_coord_tensor(places.layout()),
        make_coord(rows - get<0>(places(0)), columns - get<1>(places(0))), values, threadIdx.x);
    Tree root(tree_, typename Tree::SharedStorage{});
    auto callbacks = root.template get_consumer_store_callbacks<true>(arguments);
    callbacks.begin();
    callbacks.begin_loop(0, 0);
#pragma unroll
    for (int i = 0; i < size(values); i += 2) {
      cutlass::Array<float, 2> const pair{values(i), values(i + 1)};
      use(&values(i), get<0>(places(i)), get<1>(places(i)), callbacks.visit(pair, i / 2, 0, 0));
    }
  }

 private:
  using Tree = typename evt::Epilogue<T>::Tree;

  typename Tree::Params tree_;
};

// Results pass through shared memory, which is free for other use afterwards.
template <class T>
struct Store {
  using Element = typename T::ElementOut;

  typename T::Staging& staging;

  CUTLASS_DEVICE void put(int row, int column, cutlass::Array<Element, 2> pair) const {
    using Pair = cutlass::AlignedArray<Element, 2>;
    auto* const target = reinterpret_cast<Pair*>(staging.values + row * T::kStagingPitch + column);
    static_cast<cutlass::Array<Element, 2>&>(*target) = pair;
  }

  CUTLASS_DEVICE void flush(Gemm const& gemm, Tile const& tile) const {
    constexpr int kWidth = kVectorBytes / sizeof(Element), kPerRow = T::kTileN / kWidth;
    Output const& out = gemm.out;
    sync_block();
    for (int unit = threadIdx.x; unit < T::kTileM * kPerRow; unit += T::kThreads) {
      int const row = unit / kPerRow, column = unit % kPerRow * kWidth;
      int const m = tile.m + row, n = tile.n + column;
      if (m >= tile.m_end || n >= tile.n_end) continue;
      Element const* const source = staging.values + row * T::kStagingPitch + column;
      Element* const target =
          static_cast<Element*>(out.data) + tile.batch * out.batch_stride + m * out.row_stride + n;
      if (out.aligned && (!T::kRaggedN || (n % kWidth == 0 && n + kWidth <= tile.n_end))) {
        *reinterpret_cast<uint4*>(target) = *reinterpret_cast<uint4 const*>(source);
      } else {
        for (int i = 0; i < kWidth && n + i < tile.n_end; ++i) target[i] = source[i];
      }
    }
    sync_block();
  }
};

template <class T>
struct Epilogue {
  Visitor<T> visitor;

  CUTLASS_DEVICE void run(Gemm const& gemm, Tile const& tile, typename T::Sums& sums,
                          typename T::Staging& staging) const {
    Store<T> const store{staging};
    if (is_off_step<T>(gemm, tile.batch)) cute::fill(sums, NAN);
    visitor.visit(gemm, tile, sums,
                  [&](float*, int row, int column, auto pair) { store.put(row, column, pair); });
    store.flush(gemm, tile);
  }
};

}  // namespace fp8gemm::mma_sync
