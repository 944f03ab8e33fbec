// A hostile GPU on one CPU thread. It shows a kernel's logic, never its speed.
//
// Each CUDA thread is a fiber, and blocks, warps and lanes run in a shuffled order. Device pointers are not
// host addresses, so only the wrappers can follow them, and each access is checked on the way.
#pragma once

#include <functional>
#include <map>
#include <string>
#include <vector>

#include "cuda/context.h"

namespace vk::emulator {

// Where in a kernel's source a wrapper was called.
struct Site {
  Site(const char* file = __builtin_FILE(), int line = __builtin_LINE()) : file(file), line(line) {}

  const char* file;
  int line;
};

struct Place {
  unsigned thread, block, blocks;
};

// What the tests may read, about the calls since they last did.
struct Counters {
  int64_t launches, products, bank_conflicts;  // a product is one mma instruction
  std::map<uintptr_t, int64_t> bytes_read;     // by the host address of the tensor
};

extern Place place;
extern cuda::Card card;
extern Counters counters;
extern bool counting;  // bank conflicts and bytes, which is slow

// scheduler.cpp

// What the lanes of a warp do together, once each has left its operands.
using Collective = void (*)(void* const* operands, Site site);

void run_grid(const std::function<void()>& kernel, unsigned blocks, int threads, int shared_bytes);
// Waits for the rest of the warp; or for the whole block, if there is no collective.
void meet(Collective collective, void* operands, Site site);
// Ends the op, and raises RuntimeError in Python.
[[noreturn]] void fault(Site site, const char* format, ...) __attribute__((format(printf, 2, 3)));
// Runs an op's host code, and turns its faults into exceptions.
void guard(const std::function<void()>& op);
void need_sm80(Site site);

// memory.cpp

// The same tensor at a device address. It lasts until `forget_tensors`.
Tensor map_tensor(Tensor host);
void forget_tensors();
void* shared_memory();
// The host address of an access by the running thread.
void* reach(const void* address, int bytes, bool writing, Site site);
void copy_async(void* to, const void* from, bool wanted, Site site = {});
void commit_copies();
void wait_copies(int pending);
void begin_block(int shared_bytes);
void end_thread();
void sync_block();
void sync_warp(void* const* operands, Site site);

// warp.cpp

struct Shuffle {
  uint64_t value;
  int source;
};

struct Matrices {
  uint32_t* to;
  const void* row;
  bool transposed;
};

struct Product {
  float* c;
  const uint32_t* a;
  uint32_t b[2];
  bool is_half;
};

extern const std::vector<float> kHalves;  // the value of every float16
uint32_t round_to_half(float x);
uint32_t round_to_bfloat(float x);
void ballot(void* const* operands, Site site);
void shuffle(void* const* operands, Site site);
void load_matrices(void* const* operands, Site site);
void mma(void* const* operands, Site site);

}  // namespace vk::emulator
