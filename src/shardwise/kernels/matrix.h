#pragma once

#include <cstdint>

#include "shardwise/kernels/dtype.h"

namespace shardwise::kernels {

// The shape of contiguous rows in bfloat16, float32 or float64. Loops over them compute in the
// *wide* type, which is the same but at least 32 bits.
struct Matrix {
  std::int64_t rows;
  std::int64_t width;
  DType dtype;
};

}  // namespace shardwise::kernels
