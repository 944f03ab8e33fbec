// Stands in for the CUDA runtime under the real `_cuda`. It runs no kernel: it refuses what a card would, and
// notes each call as a line of JSON.
#include <cuda_runtime_api.h>

#include <cstdint>
#include <cstring>
#include <map>
#include <string>
#include <utility>

namespace {

struct Device {
  const char* name;
  int target;  // 0 if the build has no code for it
  size_t shared_bytes;
};

constexpr Device kDevices[] = {{"stub T4", 75, 64 << 10},
                               {"stub H100", 90, 227 << 10},
                               {"stub H100", 90, 227 << 10},
                               {"stub P100", 0, 48 << 10}};

thread_local int current;
thread_local cudaError_t last_error;
std::string calls, failing;
std::map<std::pair<int, const void*>, size_t> reserved;  // shared memory, by device and kernel

// Kernels are registered before this file's variables are made.
std::map<const void*, const char*>& kernels() {
  static std::map<const void*, const char*> names;
  return names;
}

std::string field(const char* name, uint64_t value) {
  return std::string(", \"") + name + "\": " + std::to_string(value);
}

cudaError_t answer(const std::string& call, cudaError_t status, const std::string& fields = "") {
  if (call == failing) status = cudaErrorLaunchFailure, failing.clear();
  calls += "{\"call\": \"" + call + '"' + field("device", current) + field("status", status) + fields + "}\n";
  return status == cudaSuccess ? status : last_error = status;
}

cudaError_t find_code(const void* kernel) {
  if (!kernels().count(kernel)) return cudaErrorInvalidDeviceFunction;
  return kDevices[current].target ? cudaSuccess : cudaErrorNoKernelImageForDevice;
}

cudaError_t judge_launch(const void* kernel, dim3 grid, dim3 block, size_t shared_bytes, uintptr_t stream) {
  if (const cudaError_t status = find_code(kernel)) return status;
  if (!grid.x || grid.x > INT32_MAX || !block.x || block.x > 1024 || grid.y * grid.z * block.y * block.z != 1)
    return cudaErrorInvalidConfiguration;
  const auto limit = reserved.find({current, kernel});
  if (shared_bytes > (limit == reserved.end() ? 48 << 10 : limit->second)) return cudaErrorInvalidValue;
  // A device's streams are numbered from 100 times its index.
  return stream && int(stream / 100) != current ? cudaErrorInvalidResourceHandle : cudaSuccess;
}

}  // namespace

extern "C" {

// ---- For the tests

const char* take_calls() {
  static std::string taken;
  return (taken = std::exchange(calls, "")).c_str();
}

void fail_next(const char* call) { failing = call; }
int pending_error() { return last_error; }

// ---- The runtime

cudaError_t cudaSetDevice(int device) {
  const bool exists = 0 <= device && device < int(std::size(kDevices));
  if (exists) current = device;
  return answer("cudaSetDevice", exists ? cudaSuccess : cudaErrorInvalidDevice);
}

cudaError_t cudaGetDeviceProperties(cudaDeviceProp* properties, int device) {
  *properties = {};
  strcpy(properties->name, kDevices[device].name);
  properties->sharedMemPerBlock = 48 << 10,
  properties->sharedMemPerBlockOptin = kDevices[device].shared_bytes;
  return answer("cudaGetDeviceProperties", cudaSuccess);
}

cudaError_t cudaFuncGetAttributes(cudaFuncAttributes* attributes, const void* kernel) {
  *attributes = {};
  attributes->ptxVersion = kDevices[current].target;
  return answer("cudaFuncGetAttributes", find_code(kernel));
}

cudaError_t cudaFuncSetAttribute(const void* kernel, cudaFuncAttribute attribute, int value) {
  const bool valid = attribute == cudaFuncAttributeMaxDynamicSharedMemorySize &&
                     size_t(value) <= kDevices[current].shared_bytes;
  const cudaError_t status =
      answer("cudaFuncSetAttribute", valid ? find_code(kernel) : cudaErrorInvalidValue);
  if (status == cudaSuccess) reserved[{current, kernel}] = value;
  return status;
}

cudaError_t cudaLaunchKernel(const void* kernel, dim3 grid, dim3 block, void**, size_t shared_bytes,
                             cudaStream_t stream) {
  const uintptr_t number = reinterpret_cast<uintptr_t>(stream);
  return answer("cudaLaunchKernel", judge_launch(kernel, grid, block, shared_bytes, number),
                field("stream", number) + field("threads", block.x) + field("shared", shared_bytes) +
                    ", \"kernel\": \"" + (kernels().count(kernel) ? kernels()[kernel] : "") + '"');
}

cudaError_t cudaGetLastError() { return std::exchange(last_error, cudaSuccess); }

const char* cudaGetErrorString(cudaError_t status) {
  static std::string text;
  return (text = "error " + std::to_string(status)).c_str();
}

// ---- What nvcc's own host code calls

void** __cudaRegisterFatBinary(void* binary) { return static_cast<void**>(binary); }
void __cudaRegisterFatBinaryEnd(void**) {}
void __cudaUnregisterFatBinary(void**) {}

void __cudaRegisterFunction(void**, const char* kernel, char*, const char* name, int, uint3*, uint3*, dim3*,
                            dim3*, int*) {
  kernels()[kernel] = name;
}

// Only a launch with <<< >>> would come here.
cudaError_t __cudaPopCallConfiguration(dim3*, dim3*, size_t*, void*) {
  return answer("__cudaPopCallConfiguration", cudaErrorMissingConfiguration);
}

cudaError_t __cudaGetKernel(void**, const void*) { return answer("__cudaGetKernel", cudaErrorNotSupported); }

cudaError_t __cudaLaunchKernel(void*, dim3, dim3, void**, size_t, cudaStream_t) {
  return answer("__cudaLaunchKernel", cudaErrorNotSupported);
}
}
