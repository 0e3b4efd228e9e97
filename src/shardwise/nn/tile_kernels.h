#pragma once

// The two ways to compute one tile. `visible` is its mask, or undefined. Backward takes the output
// and the finite lse over all keys, and gives this tile's part of the gradients.

#include "shardwise/nn/tiles.h"

namespace shardwise::nn {

// Returns `lse` with zero for a query that sees no key, so that subtracting it gives no NaN.
at::Tensor finite(const at::Tensor& lse);

// ATen's flash attention.
namespace fused {

bool takes(const Qkv& inputs, bool is_masked);
Attended attend(const Qkv& inputs, const at::Tensor& visible, bool is_causal, double scale);
Qkv backward(const Qkv& inputs, const at::Tensor& visible, bool is_causal, double scale,
             const Attended& total, const at::Tensor& output_gradient);

}  // namespace fused

// Matrix products, for any device, dtype and scoring.
namespace math {

Attended attend(const Qkv& inputs, const at::Tensor& visible, const Scoring& scoring,
                const at::Generator& generator);
Qkv backward(const Qkv& inputs, const at::Tensor& visible, const Scoring& scoring,
             const at::Generator& generator, const Attended& total,
             const at::Tensor& output_gradient);

}  // namespace math
}  // namespace shardwise::nn
