// The loader of the weights' microscales. The thread that loads the weights runs it.
#pragma once

#include <cute/arch/copy_sm90_tma.hpp>

#include "formats/microscales.h"
#include "gemm/persistent/pipeline.cuh"

namespace fp8gemm::persistent {

// A stage's microscales, swizzled as they are in memory.
template <class G>
struct StageMicroscales {
  static constexpr int kAcross = atoms_across(G::kTileK, G::kMicroBlock);
  alignas(16) uint8_t atoms[G::kSetsA * kAcross * kAtomBytes];  // A set lies within a row of them.
};

// What every stage gets if FP8 weights have no microscales: ones, in e8m0.
struct UnitAtoms {
  alignas(16) uint8_t bytes[2 * kAtomBytes];

  constexpr UnitAtoms() : bytes() {
    for (uint8_t& byte : bytes) byte = 127;
  }
};
static __device__ const UnitAtoms kUnitAtoms;

// Where a set of the tile's weights begins among the rows of microscales.
CUTLASS_DEVICE int first_scale_row(Gemm const& gemm, Tile const& tile, int set) {
  return set * int(gemm.a.rows) + tile.m;
}

// A row of atoms is contiguous along K, so plain bulk copies bring a tile's scales as they are.
template <class T>
class MicroscaleSource {
 public:
  CUTLASS_DEVICE MicroscaleSource(Gemm const& gemm, Tile const& tile)
      : across_(atoms_across(gemm.k, T::kMicroBlock)),
        has_rows_(tile.m < tile.m_end),
        is_absent_(T::kBitsA == 8 && gemm.a.block_scale.data == nullptr) {
#pragma unroll
    for (int set = 0; set < T::kSetsA; ++set) {
      first_[set] =
          static_cast<uint8_t const*>(gemm.a.block_scale.data) +
          (T::kGrouped ? tile.batch * gemm.a.block_scale.batch_stride : 0) +
          microscale_offset(first_scale_row(gemm, tile, set) / kAtomRows * kAtomRows, 0, across_);
    }
  }

  CUTLASS_DEVICE int copy(int block, Shared<T> shared, int slot, uint64_t* barrier) const {
    int all_bytes = 0;
    for_each_set(block, block + 1, [&](int set, uint8_t const* source, int bytes) {
      ptx::copy_bulk(shared.scales(slot).atoms + set * kAcross * kAtomBytes,
                     is_absent_ ? kUnitAtoms.bytes : source, bytes, barrier);
      all_bytes += bytes;
    });
    return all_bytes;
  }

  CUTLASS_DEVICE void prefetch(int begin, int end) const {
    if (is_absent_) return;
    for_each_set(begin, end, [](int, uint8_t const* source, int bytes) {
      if (bytes != 0) cute::SM90_BULK_COPY_G2S::PREFETCH::copy(source, bytes);
    });
  }

 private:
  static constexpr int kAcross = T::StageScales::kAcross;
  static_assert(T::kBitsA != 8 || kAcross * kAtomBytes <= sizeof(UnitAtoms));

  // Visits what exists of the atoms for a range of stages.
  template <class Visit>
  CUTLASS_DEVICE void for_each_set(int begin, int end, Visit visit) const {
    int const bytes = (min(end * kAcross, across_) - begin * kAcross) * kAtomBytes;
#pragma unroll
    for (int set = 0; set < T::kSetsA && has_rows_; ++set) {
      visit(set, first_[set] + int64_t(begin) * kAcross * kAtomBytes, bytes);
    }
  }

  int across_;
  bool has_rows_, is_absent_;
  uint8_t const* first_[T::kSetsA];
};

}  // namespace fp8gemm::persistent
