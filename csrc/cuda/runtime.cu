#include "cuda/runtime.h"

namespace vk::cuda {

// Every kernel is compiled for the same targets, so this one shows which of them the driver picks.
static __global__ void witness() {}

Card find_card(int device) {
  cudaDeviceProp properties;
  cudaFuncAttributes code;
  check(cudaGetDeviceProperties(&properties, device), "describe the device");
  check(cudaFuncGetAttributes(&code, witness), "find code for the device");
  return {properties.name, code.ptxVersion};
}

}  // namespace vk::cuda
