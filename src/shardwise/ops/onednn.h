#pragma once

// fp32 matrix products through oneDNN, which torch itself uses only for narrower floats.

#include <ATen/core/Tensor.h>

namespace shardwise::ops::onednn {

// Whether these matrices are fp32 on a CPU, and large enough to repay the call.
bool suits(const at::Tensor& left, const at::Tensor& right);

at::Tensor multiply(const at::Tensor& left, const at::Tensor& right);

// sum ← beta·sum + alpha·left·right
void multiply_into(const at::Tensor& sum, const at::Tensor& left, const at::Tensor& right,
                   double beta, double alpha);

}  // namespace shardwise::ops::onednn
