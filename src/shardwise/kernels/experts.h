#pragma once

// The loops between the products of SwiGLU experts. *Scales* are of the wide type.

#include <cstddef>
#include <cstdint>
#include <span>

#include "shardwise/kernels/matrix.h"

namespace shardwise::kernels {

// hidden = silu(gate) * up, where each row of `projections` is a row of gate and one of up.
void packed_swiglu(void* hidden, const void* projections, Matrix shape);

// The backward of the rows scale * swiglu(projections). `hidden` has their gradient at first, and
// ends up with those rows, which the next product's weight gradient needs.
void packed_swiglu_backward(void* hidden, const void* projections, const void* scales,
                            void* projection_gradients, void* scale_gradients, Matrix shape);

// Row i of `to` becomes row `indices[i]` of `from`.
void gather_rows(void* to, const void* from, std::span<const std::int64_t> indices,
                 std::size_t row_bytes);

// Each row of `sums` takes the next `indices.size() / shape.rows` indices, and sums those rows of
// `from` in order, times their `scales` if there are any.
void sum_rows(void* sums, const void* from, std::span<const std::int64_t> indices,
              const void* scales, Matrix shape);

}  // namespace shardwise::kernels
