// TMA descriptors. They are encoded once per plan; a launch only puts the address in.
#pragma once

#include <cuda.h>

#include "common/driver.cuh"
#include "common/small_tensors.h"

namespace fp8gemm::persistent {

// A batch of row-major matrices, moved in boxes whose rows are as wide as their swizzle.
struct BoxedTensor {
  int element_bytes;
  int64_t columns, rows, batches;
  int64_t pitch, batch_stride;
  int box_columns, box_rows;
};

inline Error encode(CUtensorMap& map, BoxedTensor const& tensor) {
  int const bytes = tensor.element_bytes, row_bytes = tensor.box_columns * bytes;
  auto const type = bytes == 1   ? CU_TENSOR_MAP_DATA_TYPE_UINT8
                    : bytes == 2 ? CU_TENSOR_MAP_DATA_TYPE_UINT16
                                 : CU_TENSOR_MAP_DATA_TYPE_UINT32;
  auto const swizzle = row_bytes == 128  ? CU_TENSOR_MAP_SWIZZLE_128B
                       : row_bytes == 64 ? CU_TENSOR_MAP_SWIZZLE_64B
                       : row_bytes == 32 ? CU_TENSOR_MAP_SWIZZLE_32B
                                         : CU_TENSOR_MAP_SWIZZLE_NONE;
  bool const batched = tensor.batch_stride != 0;
  cuuint64_t const sizes[] = {cuuint64_t(tensor.columns), cuuint64_t(tensor.rows),
                              cuuint64_t(batched ? tensor.batches : 1)};
  cuuint64_t const strides[] = {cuuint64_t(tensor.pitch * bytes),
                                cuuint64_t((batched ? tensor.batch_stride : tensor.pitch) * bytes)};
  cuuint32_t const box[] = {cuuint32_t(tensor.box_columns), cuuint32_t(tensor.box_rows), 1};
  cuuint32_t const steps[] = {1, 1, 1};
  void* const placeholder = reinterpret_cast<void*>(uintptr_t{1024});
  CUresult const status =
      FP8GEMM_DRIVER(cuTensorMapEncodeTiled, &map, type, 3, placeholder, sizes, strides, box, steps,
                     CU_TENSOR_MAP_INTERLEAVE_NONE, swizzle, CU_TENSOR_MAP_L2_PROMOTION_L2_128B,
                     CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
#if __CUDA_ARCH_LIST__ >= 1000 || defined(FP8GEMM_ON_HOPPER)
  keep_inside(&map, extent_of(sizes[2], strides[1], sizes[1], strides[0], sizes[0] * bytes));
#endif
  return status == CUDA_SUCCESS ? nullptr : "TMA cannot describe a tensor of this size or pitch";
}

// The address has to be valid even if no coordinate leads to it: TMA goes there to fill in zeros.
inline Error set_address(CUtensorMap& map, void const* address) {
  CUresult const status =
      FP8GEMM_DRIVER(cuTensorMapReplaceAddress, &map, const_cast<void*>(address));
  return status == CUDA_SUCCESS ? nullptr : "TMA cannot use a tensor at this address";
}

}  // namespace fp8gemm::persistent
