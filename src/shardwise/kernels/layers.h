#pragma once

// What a transformer computes between its products, each in one pass over memory.

#include <cstdint>

#include "shardwise/kernels/matrix.h"

namespace shardwise::kernels {

// Divides each row by its root mean square, and multiplies it by the row `weight`.
void rms_norm(void* output, const void* input, const void* weight, double eps, Matrix shape);

// Adds to `weight_gradient`, which is wide.
void rms_norm_backward(void* input_gradient, void* weight_gradient, const void* gradient,
                       const void* input, const void* weight, double eps, Matrix shape);

// output = silu(gate) * up
void swiglu(void* output, const void* gate, const void* up, Matrix shape);
void swiglu_backward(void* gate_gradient, void* up_gradient, const void* gradient, const void* gate,
                     const void* up, Matrix shape);

// Turns features i and i + width / 2 of a head by an angle. `shape` is that of the cosines and
// sines, and each of their rows serves the next `heads` rows of the input.
void rotary_embedding(void* output, const void* input, const void* cosines, const void* sines,
                      std::int64_t heads, Matrix shape);

// Writes each row's cross-entropy, and replaces the logits by its gradient times `scale`.
void cross_entropy(double* losses, void* logits, const std::int64_t* labels, double scale,
                   Matrix shape);

}  // namespace shardwise::kernels
