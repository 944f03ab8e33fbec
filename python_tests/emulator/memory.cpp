// Device memory: bounds, alignment, races in shared memory, copies in flight and bank conflicts.
#include <algorithm>
#include <cstring>
#include <set>
#include <tuple>

#include "emulator.h"

namespace vk::emulator {

bool counting;

namespace {

// A device address is a region's number above a 40-bit offset, in the half of the address space that only the
// operating system may touch. Regions lie far apart, so a stray index misses them. Shared memory is region 0.
constexpr uint64_t kFirstRegion = 0xffff80, kOffsetBits = 40, kMiddle = uint64_t{1} << (kOffsetBits - 1);
constexpr int kSharedWords = 100 << 8;

struct Region {
  char* host;
  uint64_t device;
  int64_t bytes, read;
};

// Who last touched a word of shared memory, and when. Several readers of one warp count as kWarp plus that
// warp's first thread, and those of several warps as kMany.
struct Word {
  enum : uint16_t { kWarp = 1024, kMany = 2048 };

  uint64_t written, read;
  uint16_t writer, reader;
  bool in_flight;
};

struct Copy {
  void* to;
  const void* from;  // on the host; null for zeros
  int group;
};

struct Thread {
  std::vector<Copy> copies;
  int groups;
  std::map<int, int> accesses;  // by line, since the last barrier
};

alignas(16) char shared[4 * kSharedWords];
Word words[kSharedWords];
Thread threads[1024];
std::vector<Region> regions;
// Time passes at each barrier.
uint64_t now, block_began, block_synced, warp_synced[32];
// The words that one pass over the banks would serve, by first lane, line and turn.
std::map<std::tuple<int, int, int>, std::set<int>> passes;

uint64_t start_of(uint64_t region) { return ((kFirstRegion + region) << kOffsetBits) + kMiddle; }

bool in_my_warp(unsigned who) { return who < Word::kMany && who % Word::kWarp / 32 == place.thread / 32; }

bool came_before(unsigned who, uint64_t when) {
  return when < block_synced || who == place.thread ||
         (in_my_warp(who) && when < warp_synced[place.thread / 32]);
}

void touch(Word& word, bool writing, Site site) {
  const bool written = word.written >= block_began;
  if (written && word.in_flight) fault(site, "shared memory is used before the wait for its copy");
  if (!came_before(word.writer, word.written))
    fault(site, "race: no barrier since thread %d wrote this shared memory", word.writer);
  const bool alone = came_before(word.reader, word.read);
  if (writing) {
    if (!alone) fault(site, "race: no barrier since another thread read this shared memory");
    word.written = now, word.writer = place.thread, word.in_flight = false;
  } else {
    if (!written) fault(site, "shared memory is read before it is written");
    word.reader = alone ? place.thread : in_my_warp(word.reader) ? Word::kWarp + place.thread : +Word::kMany;
    word.read = now;
  }
}

// The banks serve 128 bytes at once: a whole warp's words, or a quarter's 16-byte accesses.
void note_banks(int first_word, int count, Site site) {
  const int lanes = 32 / count, turn = threads[place.thread].accesses[site.line]++;
  std::set<int>& pass = passes[{place.thread / lanes * lanes, site.line, turn}];
  for (int i = 0; i < count; ++i) pass.insert(first_word + i);
}

void count_conflicts() {
  for (const auto& [key, pass] : passes) {
    int depths[32] = {};
    for (const int word : pass) ++depths[word % 32];
    counters.bank_conflicts += *std::max_element(depths, depths + 32) - 1;
  }
  passes.clear();
  for (Thread& thread : threads) thread.accesses.clear();
}

bool is_shared(const void* address) {
  return reinterpret_cast<uint64_t>(address) >> kOffsetBits == kFirstRegion;
}

Word* word_at(void* host) { return words + (static_cast<char*>(host) - shared) / 4; }

}  // namespace

Tensor map_tensor(Tensor tensor) {
  int64_t last = 0;
  bool empty = false;
  for (int axis = 0; axis < tensor.ndim; ++axis)
    last += (tensor.shape[axis] - 1) * tensor.strides[axis], empty |= !tensor.shape[axis];
  // The low bits are kept, so a view is as badly aligned as it would be on a GPU.
  const uint64_t device = start_of(regions.size()) + reinterpret_cast<uint64_t>(tensor.data) % 64;
  regions.push_back(
      {static_cast<char*>(tensor.data), device, empty ? 0 : (last + 1) * tensor.element_size(), 0});
  if (tensor.data) tensor.data = reinterpret_cast<void*>(device);
  return tensor;
}

void forget_tensors() {
  for (size_t i = 1; i < regions.size(); ++i)
    if (counting) counters.bytes_read[reinterpret_cast<uintptr_t>(regions[i].host)] += regions[i].read;
  regions.assign(1, {shared, start_of(0), 0, 0});
  for (Thread& thread : threads) thread.copies.clear();
}

void* shared_memory() { return reinterpret_cast<void*>(start_of(0)); }

void* reach(const void* pointer, int bytes, bool writing, Site site) {
  const uint64_t address = reinterpret_cast<uint64_t>(pointer),
                 index = (address >> kOffsetBits) - kFirstRegion;
  const char* const verb = writing ? "store" : "load";
  if (index >= regions.size()) fault(site, "a %s is out of bounds: %p is not device memory", verb, pointer);
  Region& region = regions[index];
  const int64_t offset = address - region.device;
  if (offset < 0 || offset + bytes > region.bytes)
    fault(site, "a %s is out of bounds: byte %ld of %ld", verb, offset, region.bytes);
  if (address & (bytes - 1)) fault(site, "a %s of %d bytes is misaligned", verb, bytes);
  if (!writing) region.read += bytes;
  if (index == 0) {
    if (bytes < 4) fault(site, "races in shared memory are tracked by whole words");
    for (int i = 0; i < bytes / 4; ++i) touch(words[offset / 4 + i], writing, site);
    if (counting) note_banks(offset / 4, bytes / 4, site);
  }
  return region.host + offset;
}

void copy_async(void* to, const void* from, bool wanted, Site site) {
  need_sm80(site);
  if (!is_shared(to) || is_shared(from)) fault(site, "an async copy goes from global to shared memory");
  Thread& thread = threads[place.thread];
  void* const host = reach(to, 16, true, site);
  thread.copies.push_back({host, wanted ? reach(from, 16, false, site) : nullptr, thread.groups});
  memset(host, 0xff, 16);
  for (int i = 0; i < 4; ++i) word_at(host)[i].in_flight = true;
}

void commit_copies() { ++threads[place.thread].groups; }

// A copy lands as late as it may, and counts as this thread's write at that moment.
void wait_copies(int pending) {
  Thread& thread = threads[place.thread];
  auto copy = thread.copies.begin();
  for (; copy != thread.copies.end() && copy->group < thread.groups - pending; ++copy) {
    copy->from ? memcpy(copy->to, copy->from, 16) : memset(copy->to, 0, 16);
    for (int i = 0; i < 4; ++i) word_at(copy->to)[i].in_flight = false, word_at(copy->to)[i].written = now;
  }
  thread.copies.erase(thread.copies.begin(), copy);
}

void begin_block(int shared_bytes) {
  regions[0].bytes = shared_bytes;
  block_began = block_synced = ++now;
}

void end_thread() {
  if (!threads[place.thread].copies.empty()) fault({}, "a thread ends without the wait for its copy");
  threads[place.thread].groups = 0;
}

void sync_block() {
  block_synced = ++now;
  if (counting) count_conflicts();
}

void sync_warp(void* const*, Site) { warp_synced[place.thread / 32] = ++now; }

}  // namespace vk::emulator
