// Rounds a warp's values and stores them: by TMA through shared memory, or else directly.
#pragma once

#include <cutlass/numeric_conversion.h>

#include <cute/arch/copy_sm90.hpp>
#include <cute/arch/copy_sm90_tma.hpp>

#include "gemm/persistent/pipeline.cuh"

namespace fp8gemm::persistent {

// The place of a fragment's element `i` in the warp's 16 rows.
CUTLASS_DEVICE int row_of(int i) { return lane_index() / 4 + 8 * (i / 2 % 2); }
CUTLASS_DEVICE int column_of(int i) { return 8 * (i / 4) + 2 * (threadIdx.x % 4) + i % 2; }

// The row of results that it counts for, which two sets of weights along M share.
template <class T>
CUTLASS_DEVICE int result_of(int i) {
  return row_of(T::kSetsA > 1 ? 0 : i);
}

// Calls visit(i, element of the matrix) for those of a fragment's elements that lie inside it. The
// warp's rows start at `m`.
template <class T, class Visit>
CUTLASS_DEVICE void for_each_element(Output const& matrix, Tile const& tile, int m, Visit visit) {
  int64_t const row_stride = T::kTransposed ? 1 : matrix.row_stride;
  int64_t const column_stride = T::kTransposed ? matrix.column_stride : 1;
  int const rows = tile.m_end - m - row_of(0), columns = tile.n_end - tile.n - column_of(0);
  auto* group = static_cast<typename T::ElementOut*>(matrix.data) +
                tile.batch * matrix.batch_stride + (m + row_of(0)) * row_stride +
                (tile.n + column_of(0)) * column_stride;
#pragma unroll
  for (int i = 0; i < T::kFragmentSize; ++i) {
    int const row = 8 * (i / 2 % 2), column = i % 2;
    if (row < T::kWarpResults && row < rows && 8 * (i / 4) + column < columns) {
      visit(i, group[row * row_stride + column * column_stride]);
    }
    if (i % 4 == 3) group += 8 * column_stride;
  }
}

// The piece of a warp's rows that one TMA store takes, as it lies in the output.
template <class T>
struct Chunk {
  static constexpr int kElementBytes = sizeof(typename T::ElementOut);
  static constexpr int kTileColumns = std::gcd(T::kTileN, 128 / kElementBytes);
  static constexpr int kRows = T::kTransposed ? kTileColumns : kWarpRows;
  static constexpr int kColumns = T::kTransposed ? T::kWarpResults : kTileColumns;
  static constexpr int kRowBytes = kColumns * kElementBytes;  // Also the width of its swizzle.
  static constexpr int kBytes = kRows * kRowBytes;
  static constexpr int kPerSlab = T::kTileN / kTileColumns;
  static constexpr bool kStorable = kRowBytes >= 16;

  // Where the element at (m, n) of the tile's axes is staged.
  CUTLASS_DEVICE static int offset(int m, int n) {
    return swizzled<kRowBytes>(T::kTransposed ? n * kRowBytes + m * kElementBytes
                                              : m * kRowBytes + n * kElementBytes);
  }
};

template <class T>
class Store {
 public:
  using Fragment = typename T::Fragment;

  // `warp` counts among all that store.
  CUTLASS_DEVICE Store(Params const& params, Shared<T> shared, int warp)
      : params_(params), shared_(shared), warp_(warp) {}

  CUTLASS_DEVICE void begin_tile() { slot_ = 0; }

  CUTLASS_DEVICE void run(Fragment const& values, Tile const& tile, int m) {
    if constexpr (Staged::kStorable) {
      bool const staged = params_.shared.staging_slots != 0 && suits_tma(tile, m);
      if (__builtin_expect(staged, true)) return store_through_shared(values, tile, m);
    }
    for_each_element<T>(params_.gemm.out, tile, m,
                        [&](int i, Element& out) { out = convert(values[i]); });
  }

  // Shared memory has to outlive the stores that read it.
  CUTLASS_DEVICE void drain() const {
    cute::tma_store_wait<0>();
    __syncwarp();
  }

 private:
  using Element = typename T::ElementOut;
  using Staged = Chunk<T>;

  // Most tiles of this kind reach past their group's end, so they are worth staging all the same.
  static constexpr bool kClipsChunks = T::kTransposed && T::kRaggedTokens && T::kTileN > 16;

  // TMA clips at the end of the tensor but not of a group, and starts on 16-byte boundaries.
  CUTLASS_DEVICE static bool suits_tma(Tile const& tile, int m) {
    if (T::kRaggedChannels && (T::kTransposed ? m : tile.n) * sizeof(Element) % 16 != 0)
      return false;
    return T::kRaggedM ? m + kWarpRows <= tile.m_end
                       : !T::kRaggedN || kClipsChunks || tile.n + T::kTileN <= tile.n_end;
  }

  CUTLASS_DEVICE void store_through_shared(Fragment const& values, Tile const& tile, int m) {
    int const slots = params_.shared.staging_slots;
    int const batch = batch_coordinate(params_.gemm.out, tile);
    uint8_t* const staging = shared_.staging() + warp_ * slots * Staged::kBytes;
    int unsent = 0;
#pragma unroll
    for (int chunk = 0; chunk < Staged::kPerSlab; ++chunk) {
      if (slot_ == 0) drain();
#pragma unroll
      for (int n = 0; n < Staged::kTileColumns; n += 8) {
        stage_group(&values[(chunk * Staged::kTileColumns + n) / 2],
                    staging + slot_ * Staged::kBytes, n);
      }
      ++slot_, ++unsent;
      // The fence is slow, so chunks go out together unless the slots run out.
      if (slot_ == slots || chunk == Staged::kPerSlab - 1) {
        uint8_t const* const first = staging + (slot_ - unsent) * Staged::kBytes;
        int const n = tile.n + (chunk + 1 - unsent) * Staged::kTileColumns;
        if (kClipsChunks && n + unsent * Staged::kTileColumns > tile.n_end) {
          copy_out(first, tile, m, n);
        } else {
          send(first, unsent, m, n, batch);
        }
        unsent = 0;
        if (slot_ == slots) slot_ = 0;
      }
    }
  }

  CUTLASS_DEVICE void send(uint8_t const* buffer, int chunks, int m, int n, int batch) const {
    release_to_async_proxy();
    __syncwarp();
    if (cute::elect_one_sync()) {
#pragma unroll 1
      for (; chunks != 0; --chunks, buffer += Staged::kBytes, n += Staged::kTileColumns) {
        cute::SM90_TMA_STORE_3D::copy(&params_.map_out, buffer, T::kTransposed ? m : n,
                                      T::kTransposed ? n : m, batch);
      }
      cute::tma_store_arrive();
    }
  }

  // Without TMA, the staged tokens from `n` to the group's end.
  CUTLASS_DEVICE void copy_out(uint8_t const* buffer, Tile const& tile, int m, int n) const {
    constexpr int kRowLanes = std::max<int>(Staged::kRowBytes / sizeof(uint4), 1);
    Output const& out = params_.gemm.out;
    int const channel = unsigned(lane_index()) % kRowLanes * sizeof(uint4) / sizeof(Element);
    auto* const column =
        static_cast<Element*>(out.data) + tile.batch * out.batch_stride + m + channel;
    __syncwarp();
    if (m + channel >= tile.m_end) return;
#pragma unroll 1
    for (int token = unsigned(lane_index()) / kRowLanes; n + token < tile.n_end;
         token += kWarpThreads / kRowLanes) {
      *reinterpret_cast<uint4*>(column + (n + token) * out.column_stride) =
          *reinterpret_cast<uint4 const*>(buffer + Staged::offset(channel, token));
    }
  }

  // Writes the warp's 16 x 8 values that start at column `n` of a chunk.
  CUTLASS_DEVICE static void stage_group(float const* values, uint8_t* buffer, int n) {
    if constexpr (T::kSetsA > 1) {
      static_assert(sizeof(Element) == 2);
      auto* const line = buffer + Staged::offset(0, n + lane_index() % 8);
      cute::SM90_U16x2_STSM_T::copy(pack<uint32_t>(values),
                                    *reinterpret_cast<cute::uint128_t*>(line));
    } else if constexpr (sizeof(Element) == 2) {
      // Each of 16 lanes names one 16-byte row of the two 8 x 8 matrices.
      int const line = lane_index() % 16;
      int const offset =
          T::kTransposed ? Staged::offset(line & 8, n + line % 8) : Staged::offset(line, n);
      using Matrices =
          std::conditional_t<T::kTransposed, cute::SM90_U16x4_STSM_T, cute::SM90_U32x2_STSM_N>;
      Matrices::copy(pack<uint32_t>(values), pack<uint32_t>(values + 2),
                     *reinterpret_cast<cute::uint128_t*>(buffer + offset));
    } else if constexpr (sizeof(Element) == 1 && !T::kTransposed) {
#pragma unroll
      for (int i = 0; i < 4; i += 2) {
        int const offset = Staged::offset(row_of(i), n + column_of(i));
        *reinterpret_cast<uint16_t*>(buffer + offset) = pack<uint16_t>(values + i);
      }
    } else {
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        int const offset = Staged::offset(row_of(i), n + column_of(i));
        *reinterpret_cast<Element*>(buffer + offset) = convert(values[i]);
      }
    }
  }

  // Rounds to nearest even. FP8 saturates.
  CUTLASS_DEVICE static Element convert(float value) {
    return cutlass::NumericConverter<Element, float>()(value);
  }

  template <class Bits>
  CUTLASS_DEVICE static Bits pack(float const* pair) {
    auto const packed = cutlass::NumericArrayConverter<Element, float, 2>()({pair[0], pair[1]});
    return reinterpret_cast<Bits const&>(packed);
  }

  Params const& params_;
  Shared<T> shared_;
  int warp_;
  int slot_;
};

}  // namespace fp8gemm::persistent
