#include "cpu/runtime.h"

#include <sys/mman.h>

#include <algorithm>
#include <atomic>
#include <new>

#include "core/errors.h"

namespace vk::cpu {
namespace {

constexpr const char* kNames[] = {"baseline", "avx2", "avx512", "avx512_bf16"};
constexpr std::align_val_t kCacheLine{64};

int best_level() {
#if defined(__x86_64__)
  __builtin_cpu_init();
  // Every processor with AVX2 also has F16C.
  if (!__builtin_cpu_supports("avx2") || !__builtin_cpu_supports("fma")) return 0;
  if (!__builtin_cpu_supports("avx512f") || !__builtin_cpu_supports("avx512bw") ||
      !__builtin_cpu_supports("avx512dq") || !__builtin_cpu_supports("avx512vl"))
    return 1;
  return __builtin_cpu_supports("avx512bf16") ? 3 : 2;
#else
  return 0;
#endif
}

std::atomic<int> current{best_level()};

// Of the huge pages that lie wholly inside a contiguous tensor.
void advise(const Tensor& tensor, int advice) {
  constexpr int64_t kHugePage = 2 << 20;
  int64_t bytes = tensor.element_size();
  for (int axis = 0; axis < tensor.ndim; ++axis) bytes *= tensor.shape[axis];
  const int64_t first = reinterpret_cast<intptr_t>(tensor.data), begin = round_up(first, kHugePage);
  const int64_t end = (first + bytes) / kHugePage * kHugePage;
  if (begin < end) madvise(reinterpret_cast<void*>(begin), end - begin, advice);
}

}  // namespace

std::vector<std::string> instruction_sets() { return {kNames, kNames + best_level() + 1}; }

std::string instruction_set() { return kNames[level()]; }

void use_instruction_set(const std::string& name) {
  const auto found = std::find(std::begin(kNames), std::end(kNames), name);
  if (found == std::end(kNames))
    fail("unknown instruction set '", name, "'; VISIONKERN_CPU takes baseline, avx2, avx512 or avx512_bf16");
  current = std::min<int>(found - kNames, best_level());
}

int level() { return current.load(std::memory_order_relaxed); }

void prefer_huge_pages([[maybe_unused]] const Tensor& tensor) {
#if defined(MADV_HUGEPAGE)
  advise(tensor, MADV_HUGEPAGE);
#endif
}

void discard(const Tensor& tensor) { advise(tensor, MADV_DONTNEED); }

Buffer::Buffer(int64_t floats, int64_t parts)
    : stride_(round_up(floats, 16)),
      data_(static_cast<float*>(::operator new(stride_ * parts * sizeof(float), kCacheLine))) {}

Buffer::~Buffer() { ::operator delete(data_, kCacheLine); }

}  // namespace vk::cpu
