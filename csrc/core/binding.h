// What a bind.cpp needs to offer its op to Python.
//
// Shapes, dtypes and devices were checked by the op's Python shape function. A binding checks what only the
// data shows, such as ranges and page numbers, and hands the kernel its own copy of those indices.
#pragma once

#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include <functional>
#include <vector>

#include "core/dlpack.h"
#include "core/scale.h"
#include "cpu/runtime.h"

// A Tensor argument is a DLPack capsule or None. The capsule is only borrowed, so it still frees itself.
template <>
struct pybind11::detail::type_caster<vk::Tensor> {
  PYBIND11_TYPE_CASTER(vk::Tensor, const_name("Capsule | None"));

  bool load(handle source, bool) {
    if (source.is_none()) return true;
    if (!PyCapsule_IsValid(source.ptr(), "dltensor")) return false;
    const auto& given = *static_cast<vk::DLTensor*>(PyCapsule_GetPointer(source.ptr(), "dltensor"));
    if (given.device_type != vk::DLTensor::kCpu && given.device_type != vk::DLTensor::kPinned)
      vk::fail("CPU kernels cannot read DLPack device type ", given.device_type);
    value = vk::view_of(given);
    return true;
  }
};

namespace vk {

// A static Binding adds a function to the module, which runs it without the GIL. By convention the function
// takes the thread count, then the op's outputs, then the op's arguments in the order of its schema.
struct Binding {
  using Add = std::function<void(pybind11::module_&)>;

  static std::vector<Add>& all() {
    static std::vector<Add> bindings;
    return bindings;
  }

  template <class Function>
  Binding(const char* name, Function function) {
    all().push_back([=](pybind11::module_& module) {
      module.def(name, function, pybind11::call_guard<pybind11::gil_scoped_release>());
    });
  }
};

}  // namespace vk
