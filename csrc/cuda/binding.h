// Offers every Export to Python, for the GPU's module and the emulator's alike.
#pragma once

#include <pybind11/pybind11.h>

#include "core/dlpack.h"
#include "cuda/context.h"

namespace vk::cuda {

// Each op becomes name(device, stream, workspace, *arguments), and returns the words of workspace it lacks.
// A Machine lives for one call: it selects the device, takes in the tensors and runs the op.
template <class Machine>
void bind_exports(pybind11::module_& module) {
  namespace py = pybind11;
  module.def("describe", [](int device) {
    const Card& card = Machine(device).card();
    return py::make_tuple(card.name, card.target);
  });
  for (const auto& entry : Export::all()) {
    const auto call = [op = &entry.second](int device, uintptr_t stream, py::handle workspace,
                                           py::args args) {
      Machine machine(device);
      const auto tensor = [&](py::handle capsule) {
        void* given = PyCapsule_GetPointer(capsule.ptr(), "dltensor");
        if (!given) throw py::error_already_set();
        return machine.take(*static_cast<DLTensor*>(given));
      };
      std::vector<Argument> arguments;
      for (const py::handle arg : args) {
        if (arg.is_none()) {
          arguments.emplace_back();
        } else if (py::isinstance<py::int_>(arg)) {
          arguments.emplace_back(arg.cast<int64_t>());
        } else if (py::isinstance<py::float_>(arg)) {
          arguments.emplace_back(arg.cast<double>());
        } else if (py::isinstance<py::str>(arg)) {
          arguments.emplace_back(arg.cast<std::string>());
        } else {
          arguments.emplace_back(tensor(arg));
        }
      }
      Context context{machine.card(), reinterpret_cast<void*>(stream),
                      workspace.is_none() ? Tensor{} : tensor(workspace)};
      const py::gil_scoped_release unlocked;  // a launch waits when the stream's queue is full
      machine.run([&] { (*op)(context, arguments); });
      return context.missing;
    };
    module.def(entry.first.c_str(), call);
  }
}

}  // namespace vk::cuda
