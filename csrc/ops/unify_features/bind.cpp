#include "core/binding.h"
#include "ops/unify_features/params.h"

namespace vk {

static void unify_features(int threads, Tensor out, Tensor x, Tensor basis) {
  cpu::unify_features({threads, out, x, basis});
}

static const Binding unify_features_binding("unify_features", unify_features);

}  // namespace vk
