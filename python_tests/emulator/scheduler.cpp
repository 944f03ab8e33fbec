// Runs a grid on fibers. A warp runs as far ahead of the others as the barriers allow.
#include <setjmp.h>
#include <signal.h>
#include <sys/mman.h>
#include <ucontext.h>

#include <algorithm>
#include <cstdarg>
#include <cstdio>
#include <cstring>
#include <numeric>
#include <random>

#include "emulator.h"

namespace vk::emulator {

Place place;
cuda::Card card{"emulated sm_86", 86, 99 << 10};
Counters counters;

namespace {

constexpr int kMaxThreads = 1024, kStackBytes = 256 << 10;

using Jump = void* [5];

struct Fiber {
  Jump start, resume;
  bool made, fresh, done;
  Collective collective;
  Site site;
};

Fiber fibers[kMaxThreads];
void* operands[kMaxThreads];
Jump scheduler;
const std::function<void()>* body;
std::mt19937 random_order;
sigjmp_buf on_fault;
char message[512];

// swapcontext makes a system call each time, so it only starts fibers, and these builtins switch them. No
// caller may assume which registers survive.
[[noreturn]] __attribute__((noipa)) void jump(Jump to) { __builtin_longjmp(to, 1); }

__attribute__((noipa)) void switch_to(Jump from, Jump to) {
  if (!__builtin_setjmp(from)) jump(to);
}

void fiber_main() {
  if (__builtin_setjmp(fibers[place.thread].start)) {
    (*body)();
    end_thread();
    fibers[place.thread].done = true;
  }
  jump(scheduler);
}

void make_fiber(int thread) {
  char* stack =
      static_cast<char*>(mmap(0, kStackBytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANON, -1, 0));
  if (stack == MAP_FAILED) throw std::bad_alloc();
  mprotect(stack, 4096, PROT_NONE);
  static ucontext_t context;
  getcontext(&context);
  context.uc_stack.ss_sp = stack;
  context.uc_stack.ss_size = kStackBytes - thread % 64 * 576;  // staggered, to spread over the cache's sets
  makecontext(&context, fiber_main, 0);
  place.thread = thread;
  fibers[thread].made = true;
  if (!__builtin_setjmp(scheduler)) setcontext(&context);
}

bool together(const Fiber& a, const Fiber& b) {
  if (a.done || b.done) return a.done == b.done;
  return a.collective == b.collective && a.site.line == b.site.line;
}

template <int kMost>
struct Shuffled {
  explicit Shuffled(int count) : count(count) {
    std::iota(order, order + count, 0);
    std::shuffle(order, order + count, random_order);
  }

  const int* begin() const { return order; }
  const int* end() const { return order + count; }

  int count, order[kMost];
};

// Fails unless all these threads have come to the same place.
const Fiber& common_place(int first, int count, int step) {
  const Fiber& leader = fibers[first];
  for (place.thread = first; place.thread < unsigned(first + count); place.thread += step)
    if (const Fiber& other = fibers[place.thread]; !together(leader, other))
      fault((leader.done ? other : leader).site, "not every thread reaches this barrier or warp instruction");
  place.thread = first;
  return leader;
}

// Until the warp ends, or waits for the block.
void run_warp(int first) {
  const Shuffled<32> lanes(32);
  while (true) {
    for (const int lane : lanes) {
      Fiber& fiber = fibers[place.thread = first + lane];
      switch_to(scheduler, std::exchange(fiber.fresh, false) ? fiber.start : fiber.resume);
    }
    const Fiber& leader = common_place(first, 32, 1);
    if (leader.done || !leader.collective) return;
    leader.collective(operands + first, leader.site);
  }
}

void run_block(int threads, int shared_bytes) {
  begin_block(shared_bytes);
  for (int thread = 0; thread < threads; ++thread) fibers[thread].fresh = true, fibers[thread].done = false;
  do {
    for (const int warp : Shuffled<32>(threads / 32)) run_warp(32 * warp);
    sync_block();
  } while (!common_place(0, threads, 32).done);
}

}  // namespace

void run_grid(const std::function<void()>& kernel, unsigned blocks, int threads, int shared_bytes) {
  if (!blocks || threads < 32 || threads > kMaxThreads || threads % 32 || shared_bytes > card.shared_bytes)
    fault({}, "%u blocks of %d threads and %d shared bytes are outside the card's limits", blocks, threads,
          shared_bytes);
  for (int thread = 0; thread < threads; ++thread)
    if (!fibers[thread].made) make_fiber(thread);
  ++counters.launches;
  body = &kernel;
  place.blocks = blocks;
  // A stride that shares no factor with the count visits each block once.
  uint64_t stride = random_order() % blocks + 1, block = random_order();
  while (std::gcd(stride, blocks) != 1) ++stride;
  for (unsigned i = 0; i < blocks; ++i) {
    place.block = block = (block + stride) % blocks;
    run_block(threads, shared_bytes);
  }
}

void meet(Collective collective, void* given, Site site) {
  Fiber& fiber = fibers[place.thread];
  fiber.collective = collective, fiber.site = site, operands[place.thread] = given;
  switch_to(fiber.resume, scheduler);
}

void fault(Site site, const char* format, ...) {
  va_list parts;
  va_start(parts, format);
  const int used = vsnprintf(message, sizeof message / 2, format, parts);
  va_end(parts);
  snprintf(message + used, sizeof message - used, " (%s:%d, block %u, thread %u)", site.file, site.line,
           place.block, place.thread);
  siglongjmp(on_fault, 1);
}

void guard(const std::function<void()>& op) {
  struct Handler {
    struct sigaction ours{}, before;

    Handler() {
      ours.sa_flags = SA_NODEFER;
      ours.sa_handler = [](int) {
        fault({}, "a pointer was followed outside the wrappers, or by host code");
      };
      sigaction(SIGSEGV, &ours, &before);
    }
    ~Handler() { sigaction(SIGSEGV, &before, nullptr); }
  } handler;
  if (sigsetjmp(on_fault, 0)) throw std::runtime_error(message);
  op();
}

void need_sm80(Site site) {
  if (card.target < 80) fault(site, "this instruction needs sm_80");
}

}  // namespace vk::emulator
