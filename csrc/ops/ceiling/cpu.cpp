#include "cpu/matrix.h"
#include "cpu/parallel.h"
#include "cpu/prefetch.h"
#include "ops/ceiling/params.h"

namespace vk::VK_ISA {

// Of random operands in registers: the unit runs faster on zeros, which draw less power.
template <class Word>
static void multiply_matrices(const CeilingParams& p) {
  constexpr int kSteps = 1 << 12, kItemsPerThread = 64;
  parallel_for(p.threads, p.threads * kItemsPerThread, 1, [](int64_t begin, int64_t end, int) {
    const MatrixUnit<Word> unit;
    uint32_t words[kMatrixSide * kLanes], bits = 1;
    for (uint32_t& word : words) word = ((bits = bits * 1664525 + 1013904223) & 0x80ff80ff) | 0x3f003f00;
    Matrix<4>::load(words, sizeof(Vec)), Matrix<5>::load(words, sizeof(Vec));
    const auto add = [](auto... sums) { (sums.add_product(Matrix<4>{}, Matrix<5>{}, Word{}), ...); };
    for (int64_t step = begin * kSteps; step < end * kSteps; ++step)
      add(Matrix<0>{}, Matrix<1>{}, Matrix<2>{}, Matrix<3>{});
  });
  *p.work = int64_t{2} * kLanes * Word::kPack * kMatrixSide * kMatrixSide * 4 * kSteps * kItemsPerThread *
            p.threads;
}

// Only the dtype of the data matters.
void multiply_only(const CeilingParams& p) {
  dispatch_float(p.data.dtype, [&](auto type) {
    using Word = Words<decltype(type)>;
    if constexpr (kOnMatrixUnit<Word>) return multiply_matrices<Word>(p);
    constexpr int kChains = 12, kSteps = 1 << 16, kItemsPerThread = 64;
    parallel_for(p.threads, p.threads * kItemsPerThread, 1, [](int64_t begin, int64_t end, int) {
      // Volatile at both ends, so that the compiler can neither merge the chains nor drop them.
      volatile Vec opaque{};
      Vec sums[kChains];
      VK_UNROLL
      for (Vec& sum : sums) sum = opaque;
      const Vec x = opaque;
      for (int64_t step = begin * kSteps; step < end * kSteps; ++step) {
        VK_UNROLL
        for (Vec& sum : sums) sum = Word::multiply_add(x, sum, sum);
      }
      VK_UNROLL
      for (const Vec& sum : sums) opaque = sum;
    });
    *p.work = int64_t{2} * kLanes * Word::kPack * kChains * kSteps * kItemsPerThread * p.threads;
  });
}

void read_only(const CeilingParams& p) {
  constexpr int kBlock = 4096, kStreams = 4, kAhead = 1024;  // several streams are read faster than one
  const int64_t blocks = p.data.shape[0] * p.data.element_size() / (kStreams * kBlock);
  parallel_for(p.threads, blocks, 64, [&](int64_t begin, int64_t end, int) {
    Bits seen{};
    for (int64_t i = begin * kBlock; i < end * kBlock; i += kCacheLine) {
      VK_UNROLL
      for (int s = 0; s < kStreams; ++s) {
        const char* line = static_cast<const char*>(p.data.data) + s * blocks * kBlock + i;
        prefetch(line + kAhead, kCacheLine);
        seen |= load_raw<Bits>(line);
      }
    }
    [[maybe_unused]] volatile Bits kept = seen;
  });
  *p.work = kStreams * blocks * kBlock;
}

}  // namespace vk::VK_ISA
