#include "cuda/binding.h"
#include "cuda/runtime.h"

namespace vk::cuda {
namespace {

// Python's device guard puts back the device that was current before.
class Gpu {
 public:
  explicit Gpu(int device) : device_(device) { check(cudaSetDevice(device), "select the device"); }

  const Card& card() const {
    static std::map<int, Card> cards;  // guarded by the GIL
    if (!cards.count(device_)) cards.emplace(device_, find_card(device_));
    return cards.at(device_);
  }

  Tensor take(const DLTensor& given) const {
    if (given.device_type != DLTensor::kCuda || given.device_id != device_)
      fail("a kernel on cuda:", device_, " was given a tensor of another device");
    return view_of(given);
  }

  void run(const std::function<void()>& op) const { op(); }

 private:
  int device_;
};

}  // namespace
}  // namespace vk::cuda

PYBIND11_MODULE(_cuda, module) {
  using namespace vk::cuda;
  module.attr("architectures") = VK_ARCHITECTURES;
  module.attr("toolkit") = CUDART_VERSION;
  bind_exports<Gpu>(module);
}
