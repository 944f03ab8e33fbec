// The choice of instruction set, and the kernels' working memory.
#pragma once

#include <string>
#include <vector>

#include "core/tensor.h"

namespace vk::cpu {

// The sets that this build and this processor both have, slowest first.
std::vector<std::string> instruction_sets();
std::string instruction_set();
void use_instruction_set(const std::string& name);
// The place of the set in use in the list of VK_CPU_KERNEL.
int level();

// Asks for huge pages under a contiguous tensor that has not been written yet. A large allocation is fresh
// from the system each time, and faulting it in by small pages can take longer than computing it.
void prefer_huge_pages(const Tensor& tensor);
// Hands the memory under a contiguous tensor back to the system. Its values are then undefined.
void discard(const Tensor& tensor);

// Uninitialised floats in equal parts, each aligned to a cache line. Made before a parallel region, from
// which an exception could not escape.
class Buffer {
 public:
  explicit Buffer(int64_t floats, int64_t parts = 1);
  ~Buffer();
  Buffer(const Buffer&) = delete;
  Buffer& operator=(const Buffer&) = delete;

  VK_INLINE float* part(int64_t index = 0) const { return data_ + index * stride_; }

 private:
  int64_t stride_;
  float* data_;
};

}  // namespace vk::cpu

// Declares each instruction set's build of a kernel, and cpu::name(params), which runs the one in use.
#define VK_DECLARE_BUILD(isa, name, Params) \
  namespace isa {                           \
  void name(const Params&);                 \
  }

#if defined(__x86_64__)
#define VK_CPU_KERNEL(name, Params)                                                        \
  VK_DECLARE_BUILD(baseline, name, Params)                                                 \
  VK_DECLARE_BUILD(avx2, name, Params)                                                     \
  VK_DECLARE_BUILD(avx512, name, Params)                                                   \
  VK_DECLARE_BUILD(avx512_bf16, name, Params)                                              \
  namespace cpu {                                                                          \
  inline void name(const Params& params) {                                                 \
    using Kernel = void (*)(const Params&);                                                \
    const Kernel builds[] = {baseline::name, avx2::name, avx512::name, avx512_bf16::name}; \
    builds[level()](params);                                                               \
  }                                                                                        \
  }
#else
#define VK_CPU_KERNEL(name, Params)        \
  VK_DECLARE_BUILD(baseline, name, Params) \
  namespace cpu {                          \
  using baseline::name;                    \
  }
#endif
