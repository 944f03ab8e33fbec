#include <mutex>
#include <set>

#include "cuda/runtime.h"

namespace vk::cuda {

// Every kernel is compiled for the same targets, so this one shows which of them the driver picks.
static __global__ void witness() {}

Card find_card(int device) {
  cudaDeviceProp properties;
  cudaFuncAttributes code;
  check(cudaGetDeviceProperties(&properties, device), "describe the device");
  check(cudaFuncGetAttributes(&code, witness), "find code for the device");
  return {properties.name, code.ptxVersion, static_cast<int>(properties.sharedMemPerBlockOptin)};
}

void allow_all_shared_memory(const Card& card, const void* kernel) {
  static std::mutex mutex;
  static std::set<std::pair<const Card*, const void*>> allowed;
  const std::lock_guard<std::mutex> locked(mutex);
  if (allowed.count({&card, kernel})) return;
  check(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, card.shared_bytes),
        "reserve shared memory");
  allowed.emplace(&card, kernel);
}

}  // namespace vk::cuda
