#include "cpu/runtime.h"

#if defined(__x86_64__)
#include <cpuid.h>
#endif
#include <sys/syscall.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <utility>

#include "core/errors.h"

namespace vk::cpu {
namespace {

constexpr const char* kNames[] = {"baseline", "avx2", "avx512", "avx512_bf16", "amx"};

// Linux lends the tile registers only to a process that has asked for them.
[[maybe_unused]] bool may_use_amx() {
#if defined(__x86_64__) && defined(__linux__)
  constexpr unsigned kBf16TileInt8 = 1 << 22 | 1 << 24 | 1 << 25;
  constexpr int kRequestPermission = 0x1023, kTileData = 18;
  unsigned a, b, c, d;
  return VK_RECENT_ASSEMBLER && __get_cpuid_count(7, 0, &a, &b, &c, &d) &&
         (d & kBf16TileInt8) == kBf16TileInt8 && !syscall(SYS_arch_prctl, kRequestPermission, kTileData);
#else
  return false;
#endif
}

int best_level() {
#if defined(__x86_64__)
  __builtin_cpu_init();
  // Every processor with AVX2 also has F16C.
  if (!__builtin_cpu_supports("avx2") || !__builtin_cpu_supports("fma")) return 0;
  if (!__builtin_cpu_supports("avx512f") || !__builtin_cpu_supports("avx512bw") ||
      !__builtin_cpu_supports("avx512dq") || !__builtin_cpu_supports("avx512vl"))
    return 1;
  if (!__builtin_cpu_supports("avx512bf16")) return 2;
  return may_use_amx() ? 4 : 3;
#else
  return 0;
#endif
}

bool is_built([[maybe_unused]] int level) {
#if defined(VK_NATIVE_SET)
  return level == 0 || kNames[level] == std::string(VK_NATIVE_SET);
#else
  return true;
#endif
}

// The best set up to `cap` that this build and this processor both have.
int usable_level(int cap = std::size(kNames)) {
  int level = std::min(cap, best_level());
  while (!is_built(level)) --level;
  return level;
}

std::atomic<int> current{usable_level()};

bool has_vex_byte_dot() {
#if defined(__x86_64__)
  unsigned a, b, c, d;
  return VK_RECENT_ASSEMBLER && __get_cpuid_count(7, 1, &a, &b, &c, &d) && a >> 4 & 1;
#else
  return false;
#endif
}

}  // namespace

std::vector<std::string> instruction_sets() {
  std::vector<std::string> names;
  for (int level = 0, best = best_level(); level <= best; ++level)
    if (is_built(level)) names.push_back(kNames[level]);
  return names;
}

std::string instruction_set() { return kNames[level()]; }

void use_instruction_set(const std::string& name) {
  const auto found = std::find(std::begin(kNames), std::end(kNames), name);
  if (found == std::end(kNames))
    fail("unknown instruction set '", name,
         "'; VISIONKERN_CPU takes baseline, avx2, avx512, avx512_bf16 or amx");
  current = usable_level(found - kNames);
}

int level() { return current.load(std::memory_order_relaxed); }

bool has_byte_dot() {
  static const bool narrow = has_vex_byte_dot();
#if defined(__x86_64__)
  if (level() > 1) return level() > 2 || __builtin_cpu_supports("avx512vnni");
#endif
  return level() == 1 && narrow;
}

int64_t cache_bytes() {
#if defined(_SC_LEVEL2_CACHE_SIZE)
  static const int64_t reported = sysconf(_SC_LEVEL2_CACHE_SIZE);
  if (reported > 0) return std::clamp<int64_t>(reported, 256 << 10, 2 << 20);
#endif
  return 512 << 10;
}

static thread_local std::vector<int64_t> tasks_noted;

void note_tasks(int64_t tasks) {
  if (tasks_noted.size() < 16) tasks_noted.push_back(tasks);
}

std::vector<int64_t> recent_tasks() { return std::exchange(tasks_noted, {}); }

}  // namespace vk::cpu
