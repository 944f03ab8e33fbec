#include "core/binding.h"

PYBIND11_MODULE(_C, module) {
  module.def("instruction_sets", vk::cpu::instruction_sets);
  module.def("instruction_set", vk::cpu::instruction_set);
  module.def("use_instruction_set", vk::cpu::use_instruction_set);
  module.def("has_byte_dot", vk::cpu::has_byte_dot);
  module.def("recent_tasks", vk::cpu::recent_tasks);
  module.def("release_memory", vk::cpu::release_memory);
  module.def("prefer_huge_pages", vk::cpu::prefer_huge_pages);
  module.def("discard", vk::cpu::discard);
  for (const auto& add : vk::Binding::all()) add(module);
}
