// Reads the matrix that the epilogue adds, such as a residual.
#pragma once

#include <cute/arch/copy_sm90_tma.hpp>

#include "gemm/persistent/store.cuh"

namespace fp8gemm::persistent {

// Whether a tile's part of an aligned matrix starts on 16-byte boundaries.
template <class T>
constexpr bool kStartsAligned = sizeof(typename T::ElementOut) >= 2 && !T::kRaggedChannels;

// One warp brings a tile's part into L2, while the mainloop runs.
template <class T>
CUTLASS_DEVICE void prefetch_addend(Output const& addend, Tile const& tile) {
  if (!kStartsAligned<T> || !addend.aligned) return;
  constexpr int kBytes = sizeof(typename T::ElementOut);
  int const rows = min(tile.m_end - tile.m, T::kTileM),
            columns = min(tile.n_end - tile.n, T::kTileN);
  int const tokens = T::kTransposed ? columns : rows, channels = T::kTransposed ? rows : columns;
  auto const* const first = static_cast<char const*>(addend.data) +
                            kBytes * (tile.batch * addend.batch_stride +
                                      tile.m * addend.row_stride + tile.n * addend.column_stride);
  int64_t const pitch = kBytes * (T::kTransposed ? addend.column_stride : addend.row_stride);
#pragma unroll 1
  for (int token = lane_index(); token < tokens && channels > 0; token += kWarpThreads) {
    cute::SM90_BULK_COPY_G2S::PREFETCH::copy(first + token * pitch, channels * kBytes);
  }
}

// Among four neighbouring lanes, word j of lane i becomes word i of lane j.
CUTLASS_DEVICE void transpose_quad(uint32_t (&words)[4]) {
#pragma unroll
  for (int bit = 1; bit < 4; bit *= 2) {
    bool const is_upper = threadIdx.x & bit;
#pragma unroll
    for (int low = 0; low < 4; ++low) {
      if (low & bit) continue;
      uint32_t const other = __shfl_xor_sync(~0u, is_upper ? words[low] : words[low | bit], bit);
      words[low] = is_upper ? other : words[low];
      words[low | bit] = is_upper ? words[low | bit] : other;
    }
  }
}

// Each lane loads eight neighbouring values and passes them round. Loading them where they are
// needed would take eight times as many passes through L1.
template <class T, class Visit>
CUTLASS_DEVICE void read_by_vectors(Output const& addend, Tile const& tile, int m, Visit visit) {
  using Element = typename T::ElementOut;
  int const own = 8 * (threadIdx.x % 4), rows = tile.m_end - m - row_of(0);
  int const columns = min(tile.n_end - tile.n, T::kTileN) - own;
  auto const* const first = static_cast<Element const*>(addend.data) +
                            tile.batch * addend.batch_stride + (m + row_of(0)) * addend.row_stride +
                            tile.n + own;
#pragma unroll
  for (int group = 0; group < T::kColumnGroups; group += 4) {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      uint4 loaded{};
      if (8 * half < rows && 8 * group < columns) {
        loaded = *reinterpret_cast<uint4 const*>(first + 8 * half * addend.row_stride + 8 * group);
      }
      uint32_t words[4] = {loaded.x, loaded.y, loaded.z, loaded.w};
      transpose_quad(words);
#pragma unroll
      for (int j = 0; j < 4 && group + j < T::kColumnGroups; ++j) {
        int const i = 4 * (group + j) + 2 * half;
        visit(i, float(Element::bitcast(words[j]))),
            visit(i + 1, float(Element::bitcast(words[j] >> 16)));
      }
    }
  }
}

// Calls visit(i, value) for a fragment's elements. The warp's rows start at `m`.
template <class T, class Visit>
CUTLASS_DEVICE void read_addend(Output const& addend, Tile const& tile, int m, Visit visit) {
  if constexpr (kStartsAligned<T> && sizeof(typename T::ElementOut) == 2 && !T::kTransposed) {
    if (addend.aligned) return read_by_vectors<T>(addend, tile, m, visit);
  }
  for_each_element<T>(addend, tile, m, [&](int i, auto const& value) { visit(i, float(value)); });
}

}  // namespace fp8gemm::persistent
