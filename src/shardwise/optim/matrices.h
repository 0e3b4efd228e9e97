#pragma once

#include <cstdint>
#include <optional>
#include <vector>

#include "shardwise/plan/ownership.h"

namespace shardwise::optim {

// How a parameter is read as matrices. Its last two dimensions are rows and columns, and any
// before them a batch. A convolution's *kernel* is one matrix, with a row for each entry of its
// first dimension.
struct Reading {
  // By default a parameter is a kernel if it has four dimensions or more.
  std::optional<bool> is_kernel{};
  // A fused weight is several matrices, whose sizes are in this ratio.
  std::vector<std::int64_t> parts{1};
  bool splits_columns = false;

  bool operator==(const Reading&) const = default;
};

struct Matrix {
  plan::Box box;
  std::int64_t rows = 0;
  std::int64_t columns = 0;
};

// Returns matrices that together cover the parameter. Throws a ValueError if it cannot be read this
// way.
std::vector<Matrix> matrices_of(const Shape& shape, const Reading& reading);

}  // namespace shardwise::optim
