// Stands in for the CUDA runtime and driver, and writes down what a kernel library asks of them.
#include <cuda.h>
#include <cuda_runtime_api.h>

#include <cstring>
#include <map>
#include <string>

extern "C" {

struct Launch {
  char const* name;
  int64_t stream, blocks, cluster, overlaps;
  int64_t words[256];  // The start of its parameters.
};

Launch launches[64];
int64_t launch_count, context_id = 1, largest_cluster = 8, device_selections;

static std::map<void const*, char const*>& names() {
  static std::map<void const*, char const*> all;
  return all;
}

void** __cudaRegisterFatBinary(void* binary) { return static_cast<void**>(binary); }
void __cudaRegisterFatBinaryEnd(void**) {}
void __cudaUnregisterFatBinary(void**) {}
void __cudaRegisterVar() {}
void __cudaRegisterFunction(void**, void const* function, char const* name) {
  names()[function] = name;
}

static cudaLaunchAttributeValue const* find(cudaLaunchConfig_t const* config, int id) {
  for (unsigned i = 0; i < config->numAttrs; ++i) {
    if (config->attrs[i].id == id) return &config->attrs[i].val;
  }
  return nullptr;
}

static int cluster_of(cudaLaunchConfig_t const* config) {
  auto const* const value = find(config, cudaLaunchAttributeClusterDimension);
  return value ? value->clusterDim.x * value->clusterDim.y * value->clusterDim.z : 1;
}

cudaError_t cudaLaunchKernelExC(cudaLaunchConfig_t const* config, void const* kernel, void** args) {
  Launch& launch = launches[launch_count++ % 64];
  launch.name = names()[kernel];
  launch.stream = reinterpret_cast<int64_t>(config->stream);
  launch.blocks = config->gridDim.x * config->gridDim.y * config->gridDim.z;
  launch.cluster = cluster_of(config);
  launch.overlaps = find(config, cudaLaunchAttributeProgrammaticStreamSerialization) != nullptr;
  std::memcpy(launch.words, args[0], sizeof(launch.words));
  return cudaSuccess;
}

cudaError_t cudaOccupancyMaxActiveClusters(int* count, void const*,
                                           cudaLaunchConfig_t const* config) {
  *count = cluster_of(config) <= largest_cluster ? 132 / cluster_of(config) : 0;
  return cudaSuccess;
}

cudaError_t cudaFuncSetAttribute(void const*, cudaFuncAttribute, int) { return cudaSuccess; }

cudaError_t cudaDeviceGetAttribute(int* shared_bytes, cudaDeviceAttr, int) {
  *shared_bytes = 227 << 10;
  return cudaSuccess;
}

cudaError_t cudaGetLastError() { return cudaSuccess; }

cudaError_t cudaGetDevice(int* device) { return *device = 0, cudaSuccess; }

cudaError_t cudaSetDevice(int) {
  ++device_selections;
  return cudaSuccess;
}

// A tensor map becomes its address, its flags, its columns and its rows. All flags are set.
static int encode(int64_t* map, int, int, int64_t address, int64_t const* sizes) {
  map[0] = address, map[1] = -1, map[2] = sizes[0], map[3] = sizes[1];
  return 0;
}
static int replace_address(int64_t* map, int64_t address) { return map[0] = address, address % 16; }
static int current_context(int64_t* context) { return *context = context_id, 0; }
static int stream_context(void*, int64_t* context) { return *context = context_id, 0; }
static int id_of(int64_t context, int64_t* id) { return *id = context, 0; }

cudaError_t cudaGetDriverEntryPointByVersion(char const* name, void** function, unsigned,
                                             unsigned long long,
                                             cudaDriverEntryPointQueryResult* status) {
  if (status != nullptr) *status = cudaDriverEntryPointSuccess;
  *function = std::map<std::string, void*>{{"cuTensorMapEncodeTiled", (void*)encode},
                                           {"cuTensorMapReplaceAddress", (void*)replace_address},
                                           {"cuCtxGetCurrent", (void*)current_context},
                                           {"cuStreamGetCtx", (void*)stream_context},
                                           {"cuCtxGetId", (void*)id_of}}[name];
  return cudaSuccess;
}
}
