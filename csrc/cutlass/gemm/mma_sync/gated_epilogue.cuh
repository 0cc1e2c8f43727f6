// The epilogue of a gated product. A tree sees two values at a time, so it runs only the chain's
// operations on vectors, once for each set of weights. The others run on the whole tile.
#pragma once

#include "gemm/mma_sync/epilogue.cuh"

namespace fp8gemm::mma_sync {

template <class T>
struct VectorsOnly : T {
  using ElementOut = float;
  struct Epilogue {
    template <class Site>
    CUTLASS_DEVICE static void run_all(Gemm const& gemm, Site&& site) {
      T::Epilogue::template run<epilogue::Phase::kVectors>(gemm, site);
    }
  };
};

template <class T>
struct TileSite {
  Gemm const& gemm;
  Tile const& tile;
  typename T::Sums &values, &up;
  typename T::Staging& staging;

  template <class Function>
  CUTLASS_DEVICE void with_up(Function function) {
#pragma unroll
    for (int i = 0; i < cute::size(values); ++i) function(values(i), up(i));
  }

  // A row's segment lies in four neighbouring lanes of each warp along N. Past the weights' end,
  // its values are zeros.
  template <class Function>
  CUTLASS_DEVICE void by_segment(Function function) {
    static_assert(T::kTileN == kScaleBlock);
    int const warp_n = threadIdx.x / (kWarpThreads * T::kWarpsM);
    bool const is_first = lane_index() % 4 == 0;
    by_row([&](int row, auto own) {
      float largest = 0.0f;
#pragma unroll
      for (int i = 0; i < cute::size(own); ++i) largest = larger_magnitude(largest, own(i));
      largest = larger_magnitude(largest, __shfl_xor_sync(~0u, largest, 1));
      largest = larger_magnitude(largest, __shfl_xor_sync(~0u, largest, 2));
      if (is_first) staging.largest[row][warp_n] = largest;
    });
    sync_block();
    float* const scales = gemm.scaling.scale + tile.n / kScaleBlock * gemm.scaling.scale_pitch;
    by_row([&](int row, auto own) {
      float largest = 0.0f;
      for (float const part : staging.largest[row]) largest = larger_magnitude(largest, part);
      bool const reports = is_first && warp_n == 0 && tile.m + row < tile.m_end;
      float const factor = function(largest, reports ? scales + tile.m + row : nullptr);
#pragma unroll
      for (int i = 0; i < cute::size(own); ++i) own(i) *= factor;
    });
  }

  // Calls use(row, this thread's values in it).
  template <class Use>
  CUTLASS_DEVICE void by_row(Use use) {
    using cute::_;
#pragma unroll
    for (int i = 0; i < 2 * cute::size<1>(values); ++i) {
      int const row = cute::get<0>(T::places()(cute::make_coord(0, i % 2), i / 2, 0));
      use(row, values(cute::make_coord(_, i % 2), i / 2, _));
    }
  }
};

template <class T>
class GatedEpilogue {
 public:
  GatedEpilogue(Gemm const& gemm) : of_gate_(gemm), of_up_(with_second_weights(gemm)) {}

  CUTLASS_DEVICE void run(Gemm const& gemm, Tile const& tile, typename T::Sums& sums,
                          typename T::Sums& up, typename T::Staging& staging) const {
    auto const scale = [&](auto const& visitor, typename T::Sums& own) {
      visitor.visit(gemm, tile, own, [](float* pair, int, int, auto scaled) {
        pair[0] = scaled[0], pair[1] = scaled[1];
      });
    };
    scale(of_gate_, sums);
    scale(of_up_, up);
    T::Epilogue::template run<epilogue::Phase::kValues>(gemm,
                                                        TileSite<T>{gemm, tile, sums, up, staging});
    Store<T> const store{staging};
    cutlass::NumericArrayConverter<typename T::ElementOut, float, 2> const round;
#pragma unroll
    for (int i = 0; i < cute::size(sums); i += 2) {
      auto const place = T::places()(i);
      store.put(cute::get<0>(place), cute::get<1>(place), round({sums(i), sums(i + 1)}));
    }
    store.flush(gemm, tile);
  }

 private:
  static Gemm with_second_weights(Gemm gemm) {
    gemm.b = gemm.gate.up;
    gemm.bias = gemm.gate.up_bias;
    return gemm;
  }

  Visitor<VectorsOnly<T>> of_gate_, of_up_;
};

}  // namespace fp8gemm::mma_sync
