#pragma once

#include <string>

namespace vk {

enum class Activation { none, relu, gelu, silu };

inline Activation activation_named(const std::string& name) {
  if (name == "silu") return Activation::silu;
  return name == "gelu" ? Activation::gelu : name == "relu" ? Activation::relu : Activation::none;
}

}  // namespace vk
