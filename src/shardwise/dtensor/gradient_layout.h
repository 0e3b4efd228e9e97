#pragma once

#include <ATen/core/Tensor.h>

namespace shardwise::dtensor {

// From now on the gradient of a plain `tensor` is made plain, which reduces or gathers a DTensor.
// That of a DTensor is redistributed to its mesh and layout.
void match_gradient_layout(const at::Tensor& tensor);

}  // namespace shardwise::dtensor
