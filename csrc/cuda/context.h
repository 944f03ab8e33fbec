// What a CUDA op is called with, and how it offers itself to Python.
#pragma once

#include <functional>
#include <map>
#include <string>
#include <utility>
#include <variant>
#include <vector>

#include "core/errors.h"
#include "core/scale.h"
#include "core/tensor.h"

namespace vk::cuda {

struct Card {
  std::string name;
  int target;        // the architecture that its code was compiled for, such as 80; the card may be newer
  int shared_bytes;  // the most that a block can have

  bool has_async_copies() const { return target >= 80; }
  bool has_tensor_cores(DType dtype) const {
    return dtype == DType::float16 || (dtype == DType::bfloat16 && target >= 80);
  }
};

struct Context {
  const Card& card;
  void* stream;
  Tensor given;  // int32 workspace, which only Python allocates
  int64_t missing = 0;

  // Null if Python has yet to supply it. The op then launches nothing, and is called again with `missing`.
  template <class T>
  T* workspace(int64_t count) {
    const int64_t words = max(1, ceil_div(count * sizeof(T), 4));
    missing = given.shape[0] < words ? words : 0;
    return missing ? nullptr : static_cast<T*>(given.data);
  }
};

using Argument = std::variant<std::monostate, int64_t, double, std::string, Tensor>;

// A static Export adds a function to the module. It takes the context, then the op's outputs, then the op's
// arguments in the order of its schema. Python has checked their shapes and dtypes, but not their contents.
struct Export {
  using Call = std::function<void(Context&, const std::vector<Argument>&)>;

  static std::map<std::string, Call>& all() {
    static std::map<std::string, Call> calls;
    return calls;
  }

  template <class... Parameters>
  Export(const char* name, void (*op)(Context&, Parameters...)) {
    all()[name] = [=](Context& context, const std::vector<Argument>& given) {
      if (given.size() != sizeof...(Parameters)) fail(name, " takes ", sizeof...(Parameters), " arguments");
      apply(op, context, given, std::index_sequence_for<Parameters...>{});
    };
  }

 private:
  template <class T>
  static T as(const Argument& given) {
    if (std::holds_alternative<std::monostate>(given)) return T{};
    return std::get<std::conditional_t<std::is_same_v<T, Scale>, double, T>>(given);
  }

  template <class... Parameters, size_t... kIndex>
  static void apply(void (*op)(Context&, Parameters...), Context& context, const std::vector<Argument>& given,
                    std::index_sequence<kIndex...>) {
    op(context, as<Parameters>(given[kIndex])...);
  }
};

}  // namespace vk::cuda
