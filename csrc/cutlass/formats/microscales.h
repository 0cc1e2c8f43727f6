// The swizzled layout of microscales. It is made of atoms, which lie in row-major order.
#pragma once

#include <cstdint>

namespace fp8gemm {

constexpr int kAtomRows = 128;
constexpr int kAtomColumns = 4;
constexpr int kAtomBytes = kAtomRows * kAtomColumns;

// How many atoms a row of `k` values takes, with a scale for every `block` of them.
__host__ __device__ constexpr int atoms_across(unsigned k, unsigned block) {
  return (k + kAtomColumns * block - 1) / (kAtomColumns * block);
}

template <class Offset = int64_t>
__host__ __device__ constexpr Offset microscale_offset(unsigned row, unsigned column, int atoms) {
  Offset const atom = Offset(row / kAtomRows) * atoms + column / kAtomColumns;
  return atom * kAtomBytes + row % 32 * 16 + row % kAtomRows / 32 * 4 + column % kAtomColumns;
}

}  // namespace fp8gemm
