// The CUDA runtime's errors, and what it knows of a card.
#pragma once

#include <cuda_runtime_api.h>

#include <stdexcept>

#include "cuda/context.h"

namespace vk::cuda {

// Raises RuntimeError in Python.
inline void check(cudaError_t status, const char* doing) {
  if (status == cudaSuccess) return;
  cudaGetLastError();
  throw std::runtime_error(std::string("CUDA could not ") + doing + ": " + cudaGetErrorString(status));
}

// The device must be the current one. Fails if the build holds no code that it can run.
Card find_card(int device);

// Lifts a kernel's limit of 48 KB on the current device, once. A limit for each launch would race between
// threads.
void allow_all_shared_memory(const Card& card, const void* kernel);

}  // namespace vk::cuda
