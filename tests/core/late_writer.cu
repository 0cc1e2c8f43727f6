// A hostile predecessor: it lets the next kernel start at once, and writes its results much later.
#include <cuda_runtime.h>

#include <cstdint>

struct Copy {
  uint8_t* target;
  uint8_t const* source;
  int64_t bytes;
};

struct Copies {
  Copy all[8];
};

__global__ void write_late(Copies copies) {
  asm volatile("griddepcontrol.launch_dependents;");
  for (int i = 0; i < 100; ++i) __nanosleep(2000);
  for (Copy const& copy : copies.all) {
    for (int64_t i = blockIdx.x * blockDim.x + threadIdx.x; i < copy.bytes;
         i += gridDim.x * blockDim.x) {
      copy.target[i] = copy.source[i];
    }
  }
}

extern "C" int launch(Copies const* copies, cudaStream_t stream) {
  write_late<<<16, 128, 0, stream>>>(*copies);
  return cudaGetLastError();
}
