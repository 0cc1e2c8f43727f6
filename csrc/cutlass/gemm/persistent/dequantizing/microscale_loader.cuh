// The loader of the weights' microscales. The thread that loads the weights runs it.
#pragma once

#include <cute/arch/copy_sm90_tma.hpp>

#include "formats/microscales.h"
#include "gemm/persistent/pipeline.cuh"

namespace fp8gemm::persistent {

// A stage's microscales, swizzled as they are in memory.
template <class G>
struct StageMicroscales {
  static constexpr int kDown = divide_up(G::kTileM, kAtomRows);
  static constexpr int kAcross = atoms_across(G::kTileK, G::kMicroBlock);
  alignas(16) uint8_t atoms[kDown * kAcross * kAtomBytes];
};

// What every stage gets if FP8 weights have no microscales: ones, in e8m0.
struct UnitAtoms {
  alignas(16) uint8_t bytes[2 * kAtomBytes];

  constexpr UnitAtoms() : bytes() {
    for (uint8_t& byte : bytes) byte = 127;
  }
};
static __device__ const UnitAtoms kUnitAtoms;

// A row of atoms is contiguous along K, so plain bulk copies bring a tile's scales as they are.
template <class T>
class MicroscaleSource {
 public:
  CUTLASS_DEVICE MicroscaleSource(Gemm const& gemm, Tile const& tile)
      : across_(atoms_across(gemm.k, T::kMicroBlock)),
        rows_left_(tile.m_end - tile.m),
        is_absent_(T::kBitsA == 8 && gemm.a.block_scale.data == nullptr),
        first_(static_cast<uint8_t const*>(gemm.a.block_scale.data) +
               (T::kGrouped ? tile.batch * gemm.a.block_scale.batch_stride : 0) +
               microscale_offset(tile.m / kAtomRows * kAtomRows, 0, across_)) {}

  CUTLASS_DEVICE int copy(int block, Shared<T> shared, int slot, uint64_t* barrier) const {
    int all_bytes = 0;
    for_each_row(block, block + 1, [&](int row, uint8_t const* source, int bytes) {
      ptx::copy_bulk(shared.scales(slot).atoms + row * kAcross * kAtomBytes,
                     is_absent_ ? kUnitAtoms.bytes : source, bytes, barrier);
      all_bytes += bytes;
    });
    return all_bytes;
  }

  CUTLASS_DEVICE void prefetch(int begin, int end) const {
    if (is_absent_) return;
    for_each_row(begin, end, [](int, uint8_t const* source, int bytes) {
      if (bytes != 0) cute::SM90_BULK_COPY_G2S::PREFETCH::copy(source, bytes);
    });
  }

 private:
  static constexpr int kAcross = T::StageScales::kAcross;
  static_assert(T::kBitsA != 8 || kAcross * kAtomBytes <= sizeof(UnitAtoms));

  // Visits what exists of the atoms for a range of stages.
  template <class Visit>
  CUTLASS_DEVICE void for_each_row(int begin, int end, Visit visit) const {
    int const bytes = (min(end * kAcross, across_) - begin * kAcross) * kAtomBytes;
#pragma unroll
    for (int row = 0; row < T::StageScales::kDown; ++row) {
      int64_t const atom = row * across_ + begin * kAcross;
      if (row * kAtomRows < rows_left_) visit(row, first_ + atom * kAtomBytes, bytes);
    }
  }

  int across_, rows_left_;
  bool is_absent_;
  uint8_t const* first_;
};

}  // namespace fp8gemm::persistent
