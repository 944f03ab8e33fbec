#include <pybind11/stl.h>

#include <mutex>

#include "cuda/binding.h"
#include "emulator.h"

namespace vk::emulator {
namespace {

// Takes CPU tensors for device tensors, one call at a time.
class Machine {
 public:
  explicit Machine(int) {
    static std::mutex busy;
    const pybind11::gil_scoped_release unlocked;
    turn_ = std::unique_lock(busy);
    forget_tensors();
  }

  const cuda::Card& card() const { return emulator::card; }
  Tensor take(const DLTensor& given) const { return map_tensor(view_of(given)); }
  void run(const std::function<void()>& op) const { guard(op); }

 private:
  std::unique_lock<std::mutex> turn_;
};

}  // namespace

PYBIND11_MODULE(_emulator, module) {
  using namespace pybind11::literals;
  module.attr("architectures") = "emulated";
  module.attr("toolkit") = 0;
  cuda::bind_exports<Machine>(module);
  module.def("become", [](int target) {
    // The shared memory of a T4, and of a consumer card.
    card = {"emulated sm_" + std::to_string(target), target, target < 80 ? 64 << 10 : 99 << 10};
  });
  module.def("start_counting", [] {
    forget_tensors();
    counters = {}, counting = true;
  });
  module.def("stop_counting", [] {
    forget_tensors();
    counting = false;
    return pybind11::dict("launches"_a = counters.launches, "products"_a = counters.products,
                          "bank_conflicts"_a = counters.bank_conflicts, "bytes_read"_a = counters.bytes_read);
  });
}

}  // namespace vk::emulator
