#pragma once

#include <cmath>
#include <cstdint>
#include <optional>

namespace vk {

using Scale = std::optional<double>;

// The softmax scale, which defaults to the inverse root of the number of terms in a logit.
inline float scale_or_default(Scale scale, int64_t terms) { return scale.value_or(1 / std::sqrt(terms)); }

}  // namespace vk
