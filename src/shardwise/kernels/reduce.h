#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <string_view>

#include "shardwise/kernels/dtype.h"

namespace shardwise::kernels {

enum class ReduceOp : std::uint8_t { kSum, kAvg, kProduct, kMin, kMax, kBitAnd, kBitOr, kBitXor };

std::string_view name_of(ReduceOp op);

// Throws std::invalid_argument for an average of integers or a bitwise op on floats.
void check_reducible(DType dtype, ReduceOp op);

struct Reduction {
  DType dtype = DType::kFloat32;
  ReduceOp op = ReduceOp::kSum;
  double divisor = 1;  // Applied to sums of floats before they are rounded to `dtype`.
};

// output[i] = (sources[0][i] op sources[1][i] op ...) / divisor, from left to right, with narrow
// floats accumulated in fp32. Min and max propagate NaN. `output` may be one of the sources.
void reduce(std::byte* output, std::span<const std::byte* const> sources, std::size_t count,
            Reduction reduction);

// The sum of squares of floating-point values, accumulated in double precision.
double sum_of_squares(const std::byte* values, std::size_t count, DType dtype);

}  // namespace shardwise::kernels
