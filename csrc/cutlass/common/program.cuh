// A program is a list of steps that are planned once, and then launched by one C call. The steps
// may come from different libraries. Each is a host class that provides
//
//   Arguments                                             a struct of words, as in abi.h
//   Error plan(Arguments, Options, int64_t& workspace)    all work that needs no pointer
//   Error launch(Arguments, void* workspace, cudaStream_t) const
//
// A call is an array of words: the stream, and then addresses and numbers. A word of the arguments
// whose top byte is not zero is open. At a launch it becomes the call's word of that index, plus
// its own other bytes.
#pragma once

#include <cstddef>
#include <cstring>
#include <memory>
#include <type_traits>
#include <vector>

#include "common/driver.cuh"

namespace fp8gemm {

using Word = uint64_t;

class Step {
 public:
  virtual ~Step() { delete next; }
  virtual Error launch(Word const* call) const = 0;

  Step* next = nullptr;
};

template <class Host>
class PlannedStep final : public Step {
 public:
  using Arguments = typename Host::Arguments;

  static Error append(Program& program, Arguments const& arguments, Options const& options) {
    constexpr int64_t kAlignment = 256;
    auto step = std::make_unique<PlannedStep>();
    int64_t const offset = (program.scratch_bytes + kAlignment - 1) / kAlignment * kAlignment;
    step->take(arguments, static_cast<char*>(program.scratch) + offset);
    int64_t workspace = 0;
    FP8GEMM_TRY(step->host_.plan(step->fixed_.arguments, options, workspace));
    if (workspace != 0) program.scratch_bytes = offset + workspace;

    Step** end = &program.first;
    while (*end != nullptr) end = &(*end)->next;
    *end = step.release();
    return nullptr;
  }

  Error launch(Word const* call) const override {
    Inputs inputs = fixed_;
    for (auto const [offset, source] : open_) add(inputs, offset, call[source]);
    return host_.launch(inputs.arguments, inputs.workspace,
                        reinterpret_cast<cudaStream_t>(call[0]));
  }

 private:
  static constexpr int kSourceShift = 56;

  struct Inputs {
    Arguments arguments;
    void* workspace;
  };
  struct OpenWord {
    size_t offset, source;
  };

  // Returns the sum.
  static Word add(Inputs& inputs, size_t offset, Word amount) {
    char* const place = reinterpret_cast<char*>(&inputs) + offset;
    Word word;
    std::memcpy(&word, place, sizeof(word));
    word += amount;
    std::memcpy(place, &word, sizeof(word));
    return word;
  }

  void take(Arguments const& arguments, void* workspace) {
    std::memcpy(&fixed_.arguments, &arguments, sizeof(arguments));  // With its padding.
    fixed_.workspace = workspace;
    for (size_t offset = 0; offset < sizeof(Inputs); offset += sizeof(Word)) {
      if (Word const source = add(fixed_, offset, 0) >> kSourceShift) {
        open_.push_back({offset, source});
        add(fixed_, offset, -(source << kSourceShift));
      }
    }
  }

  Host host_;
  Inputs fixed_;
  std::vector<OpenWord> open_;
};

// Grids are sized for one context's SMs. The caller's current context is never changed, but a new
// thread has none until it selects a device.
inline Error check_context(Program const& program, CUstream stream) {
  CUcontext context = nullptr;
  FP8GEMM_DRIVER(cuCtxGetCurrent, &context);
  if (context == nullptr) FP8GEMM_TRY(cudaSetDevice(program.device));
  unsigned long long id = 0;
  if (FP8GEMM_DRIVER(cuStreamGetCtx, stream, &context) != CUDA_SUCCESS ||
      FP8GEMM_DRIVER(cuCtxGetId, context, &id) != CUDA_SUCCESS) {
    return "the stream has no valid context";
  }
  return int64_t(id) == program.context ? nullptr : kOtherContext;
}

}  // namespace fp8gemm

#define FP8GEMM_ENTRY extern "C" __attribute__((visibility("default")))

#define FP8GEMM_EXPORT(name, ...)                                                             \
  FP8GEMM_ENTRY fp8gemm::Error fp8gemm_append_##name(fp8gemm::Program* program,               \
                                                     __VA_ARGS__::Arguments const* arguments, \
                                                     fp8gemm::Options const* options) {       \
    return fp8gemm::PlannedStep<__VA_ARGS__>::append(*program, *arguments, *options);         \
  }

FP8GEMM_ENTRY fp8gemm::Error fp8gemm_run(fp8gemm::Program const* program,
                                         fp8gemm::Word const* call) {
  FP8GEMM_TRY(fp8gemm::check_context(*program, reinterpret_cast<CUstream>(call[0])));
  for (fp8gemm::Step const* step = program->first; step != nullptr; step = step->next) {
    FP8GEMM_TRY(step->launch(call));
  }
  return nullptr;
}

FP8GEMM_ENTRY void fp8gemm_destroy(fp8gemm::Program* program) { delete program->first; }
