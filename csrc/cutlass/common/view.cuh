// Reads scales and biases whose type and strides are known only at run time.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include "common/abi.h"

namespace fp8gemm {

// Sets values[i] to the element at offset_of(i), or to `absent` where that is negative or the view
// is empty. The type is tested once, so that all the loads are in flight together.
template <int kCount, class OffsetOf>
__device__ __forceinline__ void gather(View const& view, float absent, float (&values)[kCount],
                                       OffsetOf offset_of) {
  auto load_all = [&](auto const* data) {
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      int64_t const offset = offset_of(i);
      values[i] = data != nullptr && offset >= 0 ? static_cast<float>(data[offset]) : absent;
    }
  };
  if (view.type == DataType::kFloat32) {
    load_all(static_cast<float const*>(view.data));
  } else if (view.type == DataType::kBFloat16) {
    load_all(static_cast<__nv_bfloat16 const*>(view.data));
  } else {
    load_all(static_cast<__half const*>(view.data));
  }
}

}  // namespace fp8gemm
