// On Blackwell, drivers take a tensor to be as large as the product of its sizes, and let TMA touch
// its first 128 KiB if that is more. For a small window, padded rows or shared batches, it is not.
#pragma once

#include <cstdint>

namespace fp8gemm {

// The bytes from the start of the first row of a batch of matrices to the end of the last.
constexpr int64_t extent_of(int64_t batches, int64_t batch_stride, int64_t rows, int64_t pitch,
                            int64_t row_bytes) {
  return (batches - 1) * batch_stride + (rows - 1) * pitch + row_bytes;
}

// Takes that permission out of a TMA descriptor.
inline void keep_inside(void* descriptor, int64_t extent) {
  constexpr int kPermissionBit = 85;
  if (extent < 128 << 10) {
    static_cast<unsigned char*>(descriptor)[kPermissionBit / 8] &= ~(1 << kPermissionBit % 8);
  }
}

}  // namespace fp8gemm
