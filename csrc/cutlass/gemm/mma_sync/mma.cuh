// Ada's 16 x 8 x 32 FP8 instruction for a pair of operand types. Hopper emulates it in FP16.
#pragma once

#include <cute/atom/mma_atom.hpp>

namespace fp8gemm::mma_sync {

template <class Element, class IfE4m3, class IfE5m2>
using ByFormat = std::conditional_t<std::is_same_v<Element, cutlass::float_e4m3_t>, IfE4m3, IfE5m2>;

template <class A, class B>
using MmaInstruction = ByFormat<
    A, ByFormat<B, cute::SM89_16x8x32_F32E4M3E4M3F32_TN, cute::SM89_16x8x32_F32E4M3E5M2F32_TN>,
    ByFormat<B, cute::SM89_16x8x32_F32E5M2E4M3F32_TN, cute::SM89_16x8x32_F32E5M2E5M2F32_TN>>;

}  // namespace fp8gemm::mma_sync
