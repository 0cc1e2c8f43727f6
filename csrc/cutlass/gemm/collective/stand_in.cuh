// Lets the sm120 kernels be tested on Hopper. Their MMA has the shape and register layout of Ada's,
// which Hopper can run, and they use nothing else that Hopper lacks.
#pragma once

#include "gemm/collective/gemm.cuh"
#include "gemm/mma_sync/mma.cuh"

namespace fp8gemm::sm120 {

template <class A, class B>
struct StandInMma : mma_sync::MmaInstruction<A, B> {};

// Replaces the instruction inside a mainloop's type, at whatever depth it stands.
template <class Type>
struct WithStandIn {
  using type = Type;
};
template <template <class...> class Template, class... Arguments>
struct WithStandIn<Template<Arguments...>> {
  using type = Template<typename WithStandIn<Arguments>::type...>;
};
template <class A, class B>
struct WithStandIn<cute::SM120_16x8x32_TN<A, B, float>> {
  using type = StandInMma<A, B>;
};

}  // namespace fp8gemm::sm120

template <class A, class B>
struct cute::MMA_Traits<fp8gemm::sm120::StandInMma<A, B>>
    : cute::MMA_Traits<cute::SM120_16x8x32_TN<A, B, float>> {};
