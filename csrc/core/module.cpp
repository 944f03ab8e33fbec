#include "core/binding.h"

namespace vk {
namespace {

// DLPack's DLManagedTensor, followed by what it points to.
struct Recycled {
  DLTensor tensor;
  void* context;
  void (*deleter)(Recycled*);
  int64_t shape[Tensor::kMaxDims], strides[Tensor::kMaxDims];
  cpu::Block block;
};

// A capsule like that of a contiguous tensor, over memory that is kept for another when it is freed.
pybind11::capsule recycled_like(pybind11::capsule like) {
  const DLTensor& given = *like.get_pointer<DLTensor>();
  const Tensor view = view_of(given);
  const auto deleter = [](Recycled* self) { cpu::recycle(self->block), delete self; };
  Recycled* made = new Recycled{given, nullptr, deleter, {}, {}, cpu::allocate(cpu::bytes_of(view))};
  for (int axis = 0; axis < view.ndim; ++axis)
    made->shape[axis] = view.shape[axis], made->strides[axis] = view.strides[axis];
  DLTensor& tensor = made->tensor;
  tensor.data = made->block.data, tensor.byte_offset = 0;
  tensor.shape = made->shape, tensor.strides = made->strides;
  return pybind11::capsule(made, "dltensor", [](PyObject* capsule) {
    if (!PyCapsule_IsValid(capsule, "dltensor")) return;  // whoever took it over has renamed it
    Recycled* unused = static_cast<Recycled*>(PyCapsule_GetPointer(capsule, "dltensor"));
    unused->deleter(unused);
  });
}

}  // namespace
}  // namespace vk

PYBIND11_MODULE(_C, module) {
  module.def("instruction_sets", vk::cpu::instruction_sets);
  module.def("instruction_set", vk::cpu::instruction_set);
  module.def("use_instruction_set", vk::cpu::use_instruction_set);
  module.def("has_byte_dot", vk::cpu::has_byte_dot);
  module.def("recycled_like", vk::recycled_like);
  module.def("release_memory", vk::cpu::release_memory);
  module.def("prefer_huge_pages", vk::cpu::prefer_huge_pages);
  module.def("discard", vk::cpu::discard);
  for (const auto& add : vk::Binding::all()) add(module);
}
