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

}  // namespace vk::cuda
