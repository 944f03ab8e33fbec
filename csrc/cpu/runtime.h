// What the processor has, and the choice of instruction set.
#pragma once

#include <string>
#include <vector>

#include "cpu/memory.h"

// Older toolchains can assemble neither AMX nor the int8 dot product (VNNI) of AVX2's width.
#if __GNUC__ >= 11 || __clang_major__ >= 12
#define VK_RECENT_ASSEMBLER 1
#else
#define VK_RECENT_ASSEMBLER 0
#endif

namespace vk::cpu {

// The sets that this build and this processor both have, slowest first.
std::vector<std::string> instruction_sets();
std::string instruction_set();
void use_instruction_set(const std::string& name);
// The place of the set in use in the list of VK_CPU_KERNEL.
int level();
// Whether the set in use can multiply bytes on this processor (VNNI).
bool has_byte_dot();
// Of one core's second-level cache.
int64_t cache_bytes();

// For tests of scaling: into how many tasks each of this thread's parallel loops was cut, since the last ask.
void note_tasks(int64_t tasks);
std::vector<int64_t> recent_tasks();

}  // namespace vk::cpu

// Declares each instruction set's build of a kernel, and cpu::name(params), which runs the one in use.
// They are weak, since a build for one machine leaves most of them out.
#define VK_DECLARE_BUILD(isa, name, Params) \
  namespace isa {                           \
  [[gnu::weak]] void name(const Params&);   \
  }

#if defined(__x86_64__)
#define VK_CPU_KERNEL(name, Params)                                                                   \
  VK_DECLARE_BUILD(baseline, name, Params)                                                            \
  VK_DECLARE_BUILD(avx2, name, Params)                                                                \
  VK_DECLARE_BUILD(avx512, name, Params)                                                              \
  VK_DECLARE_BUILD(avx512_bf16, name, Params)                                                         \
  VK_DECLARE_BUILD(amx, name, Params)                                                                 \
  namespace cpu {                                                                                     \
  inline void name(const Params& params) {                                                            \
    using Kernel = void (*)(const Params&);                                                           \
    const Kernel builds[] = {baseline::name, avx2::name, avx512::name, avx512_bf16::name, amx::name}; \
    builds[level()](params);                                                                          \
  }                                                                                                   \
  }
#else
#define VK_CPU_KERNEL(name, Params)        \
  VK_DECLARE_BUILD(baseline, name, Params) \
  namespace cpu {                          \
  using baseline::name;                    \
  }
#endif
