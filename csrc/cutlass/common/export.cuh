// Turns a kernel family's host class into a library with a C interface. The class provides
//
//   Traits                                          derived from Oriented<Spec>
//   Error plan(Gemm, Options, int64_t& workspace)   all work that needs no pointer
//   Error launch(Gemm, void* workspace, cudaStream_t) const
#pragma once

#include <cuda_runtime.h>

#include <memory>

#include "common/spec.h"

#define FP8GEMM_TRY(expression)                                   \
  if (::fp8gemm::Error error = ::fp8gemm::describe(expression)) { \
    return error;                                                 \
  }

namespace fp8gemm {

inline Error describe(Error error) { return error; }

inline Error describe(cudaError_t status) {
  if (status == cudaSuccess) return nullptr;
  cudaGetLastError();  // The runtime is shared: leave no error behind for its other users.
  return cudaGetErrorString(status);
}

// A new thread has no context until it selects a device, and driver calls need one.
inline Error bind_thread(int device) {
  thread_local bool bound = false;
  if (!bound) FP8GEMM_TRY(cudaSetDevice(device));
  bound = true;
  return nullptr;
}

template <class Family>
class Plan {
 public:
  static Error create(Gemm const& gemm, Options const& options, void** handle, int64_t& workspace) {
    auto plan = std::make_unique<Plan>();
    plan->gemm_ = gemm;
    plan->device_ = options.device;
    FP8GEMM_TRY(bind_thread(options.device));
    FP8GEMM_TRY(plan->family_.plan(Family::Traits::orient(gemm), options, workspace));
    *handle = plan.release();
    return nullptr;
  }

  Error launch(Call const& call) const {
    Gemm gemm = gemm_;
    point(gemm.a, call.a, call.scale_a, call.global_a);
    point(gemm.b, call.b, call.scale_b, call.global_b);
    gemm.bias.data = call.bias;
    gemm.result_scale = call.result_scale;
    gemm.groups = call.groups;
    gemm.out.data = call.out;
    gemm.alpha = call.alpha;
    gemm.beta = call.beta;
    FP8GEMM_TRY(bind_thread(device_));
    return family_.launch(Family::Traits::orient(gemm), call.workspace,
                          static_cast<cudaStream_t>(call.stream));
  }

 private:
  static void point(Operand& operand, void const* data, void const* scale, void const* global) {
    operand.data = data;
    operand.scale.data = Family::Traits::kMicroscaled ? global : scale;
    if (Family::Traits::kMicroscaled) operand.microscales = static_cast<uint8_t const*>(scale);
  }

  Family family_;
  Gemm gemm_;
  int device_;
};

}  // namespace fp8gemm

#define FP8GEMM_ENTRY extern "C" __attribute__((visibility("default")))

#define FP8GEMM_EXPORT(Family)                                                                   \
  using ExportedPlan = fp8gemm::Plan<Family>;                                                    \
  FP8GEMM_ENTRY fp8gemm::Error fp8gemm_create_plan(fp8gemm::Gemm const* gemm,                    \
                                                   fp8gemm::Options const* options, void** plan, \
                                                   int64_t* workspace) {                         \
    return ExportedPlan::create(*gemm, *options, plan, *workspace);                              \
  }                                                                                              \
  FP8GEMM_ENTRY fp8gemm::Error fp8gemm_launch(void const* plan, fp8gemm::Call const* call) {     \
    return static_cast<ExportedPlan const*>(plan)->launch(*call);                                \
  }                                                                                              \
  FP8GEMM_ENTRY void fp8gemm_destroy_plan(void* plan) { delete static_cast<ExportedPlan*>(plan); }
