// The epilogue: runs the chain of epilogue/operations.cuh on a warp's sums, and has them stored.
//
// Warps work alone, 16 rows at a time, so nothing here waits for another math warp.
#pragma once

#include "gemm/persistent/addend.cuh"

namespace fp8gemm::persistent {

// All of a thread's sums, with the vectors in shared memory.
template <class T>
struct VectorSite {
  typename T::Accumulators& sums;
  Vectors<T> const& vectors;
  int warp;

  template <class Function>
  CUTLASS_DEVICE void with_token_scale(Function function) {
    by_place([&](float& sum, int, unsigned m, int i) {
      function(sum, vectors.token_scales[T::kTransposed ? column_of(i) : m]);
    });
  }

  template <class Function>
  CUTLASS_DEVICE void with_channel(Function function) {
    by_place([&](float& sum, int set, unsigned m, int i) {
      if constexpr (T::kTransposed) {
        auto const& pair = vectors.channels[set][m / 2];
        function(sum, pair.scales[m % 2], pair.biases[m % 2]);
      } else {
        auto const pair = vectors.channels[set][column_of(i - i % 2) / 2];
        function(sum, pair.scales[i % 2], pair.biases[i % 2]);
      }
    });
  }

  template <class Function>
  CUTLASS_DEVICE void by_place(Function function) {
#pragma unroll
    for (int i = 0; i < T::kFragmentSize; ++i) {
#pragma unroll
      for (int f = 0; f < T::kFragments; ++f) {
        function(sums[f][i], T::set_of(f, i), T::warp_row(warp, T::slab_of(f)) + result_of<T>(i),
                 i);
      }
    }
  }
};

// A thread's values in one slab. The warp's rows start at `m`.
template <class T>
struct SlabSite {
  Gemm const& gemm;
  typename T::Fragment &values, &up;
  Tile const& tile;
  int m;

  template <class Function>
  CUTLASS_DEVICE void for_each(Function function) {
#pragma unroll
    for (int i = 0; i < T::kFragmentSize; ++i) function(values[i]);
  }

  template <class Function>
  CUTLASS_DEVICE void with_up(Function function) {
#pragma unroll
    for (int i = 0; i < T::kFragmentSize; ++i) {
      if (T::set_of(0, i) == 0) function(values[i], T::kSetsA > 1 ? values[i ^ 2] : up[i]);
    }
  }

  template <class Function>
  CUTLASS_DEVICE void with_addend(Function function) {
    read_addend<T>(gemm.addend, tile, m, [&](int i, float addend) { function(values[i], addend); });
  }

  // A row's segment lies in four neighbouring lanes.
  template <class Function>
  CUTLASS_DEVICE void by_segment(Function function) {
    static_assert(T::kTileN == kScaleBlock && !T::kTransposed);
    int const columns = tile.n_end - tile.n;
    if (columns < T::kTileN) {  // The others hold whatever was in shared memory.
#pragma unroll
      for (int i = 0; i < T::kFragmentSize; ++i) values[i] = column_of(i) < columns ? values[i] : 0;
    }
    float* const scales = gemm.scaling.scale + tile.n / kScaleBlock * gemm.scaling.scale_pitch;
#pragma unroll
    for (int first = 0; first < 4; first += 2) {
      float largest = 0.0f;
#pragma unroll
      for (int i = first; i < T::kFragmentSize; i += 4) {
        largest = larger_magnitude(larger_magnitude(largest, values[i]), values[i + 1]);
      }
      largest = larger_magnitude(largest, __shfl_xor_sync(~0u, largest, 1));
      largest = larger_magnitude(largest, __shfl_xor_sync(~0u, largest, 2));
      int const row = m + row_of(first);
      bool const reports = column_of(0) == 0 && row < tile.m_end;
      float const factor = function(largest, reports ? scales + row : nullptr);
#pragma unroll
      for (int i = first; i < T::kFragmentSize; i += 4)
        values[i] *= factor, values[i + 1] *= factor;
    }
  }
};

template <class T>
class Epilogue {
 public:
  CUTLASS_DEVICE Epilogue(Params const& params, Shared<T> shared, int team, int warp)
      : gemm_(params.gemm),
        control_(shared.control()),
        store_(params, shared, team * T::kRowWarps + warp),
        team_(team),
        warp_(warp) {}

  // A warp whose sums went to another block passes `owns_sums = false`.
  CUTLASS_DEVICE void run(typename T::Accumulators& sums, bool owns_sums) {
    using epilogue::Phase;
    control_.vectors_full[team_].wait(phase_);
    phase_ ^= 1;
    Tile const tile = control_.vectors[team_].tile;
    if (has_vectors()) {
      Chain::template run<Phase::kVectors>(gemm_,
                                           VectorSite<T>{sums, control_.vectors[team_], warp_});
    }
    control_.vectors_empty[team_].arrive();
    if (!owns_sums || tile.n >= tile.n_end) return;
    store_.begin_tile();
#pragma unroll
    for (int slab = 0; slab < T::kSlabs; ++slab) {
      int const m = tile.m + T::warp_row(warp_, slab);
      if (m >= tile.m_end) continue;
      Chain::template run<Phase::kValues>(
          gemm_, SlabSite<T>{gemm_, sums[slab], sums[T::kFragments - 1], tile, m});
      store_.run(sums[slab], tile, m);
    }
  }

  CUTLASS_DEVICE void sit_out() {
    control_.vectors_full[team_].wait(phase_);
    phase_ ^= 1;
    control_.vectors_empty[team_].arrive();
  }

  CUTLASS_DEVICE void drain() const { store_.drain(); }

 private:
  using Chain = typename T::Epilogue;

  // With block scales, the mainloop's sums are often final. See also is_off_step.
  CUTLASS_DEVICE bool has_vectors() const {
    return !T::kBlockScaled || gemm_.alpha != 1.0f || gemm_.bias.data != nullptr ||
           T::channels(gemm_).scale.data != nullptr || gemm_.channel_factors.data != nullptr ||
           (T::kRaggedK && isnan(control_.vectors[team_].channels[0][0].scales[0]));
  }

  Gemm const& gemm_;
  Control<T>& control_;
  Store<T> store_;
  int team_, warp_;
  uint32_t phase_ = 0;
};

}  // namespace fp8gemm::persistent
