#include "shardwise/kernels/experts.h"

#include <algorithm>
#include <cstring>
#include <vector>

#include "shardwise/kernels/arithmetic.h"

namespace shardwise::kernels {

void packed_swiglu(void* hidden, const void* projections, Matrix shape) {
  for_dtype(shape.dtype, [=]<class T, class Wide> {
    const std::int64_t width = shape.width;
    for (std::int64_t row = 0; row < shape.rows; ++row) {
      T* out = static_cast<T*>(hidden) + (row * width);
      const T* in = static_cast<const T*>(projections) + (2 * row * width);
      for_each_element(width, [=](std::int64_t i) {
        const auto gate = static_cast<Wide>(in[i]);
        out[i] = static_cast<T>(gate * sigmoid(gate) * static_cast<Wide>(in[width + i]));
      });
    }
  });
}

void packed_swiglu_backward(void* hidden, const void* projections, const void* scales,
                            void* projection_gradients, void* scale_gradients, Matrix shape) {
  for_dtype(shape.dtype, [=]<class T, class Wide> {
    const std::int64_t width = shape.width;
    std::vector<Wide> terms(width);
    Wide* const term = terms.data();
    for (std::int64_t row = 0; row < shape.rows; ++row) {
      T* values = static_cast<T*>(hidden) + (row * width);
      const T* in = static_cast<const T*>(projections) + (2 * row * width);
      T* out = static_cast<T*>(projection_gradients) + (2 * row * width);
      const Wide scale = static_cast<const Wide*>(scales)[row];
      for_each_element(width, [=](std::int64_t i) {
        const auto gradient = static_cast<Wide>(values[i]);
        const auto gate = static_cast<Wide>(in[i]);
        const auto up = static_cast<Wide>(in[width + i]);
        const Wide opening = sigmoid(gate);
        const Wide silu = gate * opening;
        term[i] = gradient * silu * up;
        values[i] = static_cast<T>(scale * silu * up);
        out[i] = static_cast<T>(scale * gradient * up * (opening + (silu * (1 - opening))));
        out[width + i] = static_cast<T>(scale * gradient * silu);
      });
      static_cast<Wide*>(scale_gradients)[row] =
          sum_over<Wide>(width, [=](std::int64_t i) { return term[i]; });
    }
  });
}

void gather_rows(void* to, const void* from, std::span<const std::int64_t> indices,
                 std::size_t row_bytes) {
  for (auto* row = static_cast<std::byte*>(to); const std::int64_t index : indices) {
    std::memcpy(row, static_cast<const std::byte*>(from) + (index * row_bytes), row_bytes);
    row += row_bytes;
  }
}

void sum_rows(void* sums, const void* from, std::span<const std::int64_t> indices,
              const void* scales, Matrix shape) {
  if (shape.rows == 0) return;
  const std::int64_t choices = std::ssize(indices) / shape.rows;
  for_dtype(shape.dtype, [=]<class T, class Wide> {
    const std::int64_t width = shape.width;
    std::vector<Wide> totals(width);
    Wide* const total = totals.data();
    for (std::int64_t row = 0; row < shape.rows; ++row) {
      std::ranges::fill(totals, 0);
      for (std::int64_t at = row * choices; at < (row + 1) * choices; ++at) {
        const T* in = static_cast<const T*>(from) + (indices[at] * width);
        const Wide scale = scales == nullptr ? 1 : static_cast<const Wide*>(scales)[at];
        for_each_element(width,
                         [=](std::int64_t i) { total[i] += scale * static_cast<Wide>(in[i]); });
      }
      T* out = static_cast<T*>(sums) + (row * width);
      for_each_element(width, [=](std::int64_t i) { out[i] = static_cast<T>(total[i]); });
    }
  });
}

}  // namespace shardwise::kernels
