#pragma once

#include <cstdint>
#include <span>
#include <utility>
#include <vector>

#include "shardwise/layout/layout.h"

namespace shardwise {

// The part of a tensor that one rank holds: along each dimension, ranges of indices joined in
// order.
struct Region {
  Region(const Layout& layout, const Shape& shape, std::span<const std::int64_t> coordinate);
  explicit Region(std::vector<std::vector<Interval>> by_dim) : intervals(std::move(by_dim)) {}

  Shape local_shape() const;
  std::int64_t volume() const;

  std::vector<std::vector<Interval>> intervals;
};

// The elements that two regions have in common.
struct Overlap {
  // Neighbouring indices, and where they start in each region's local tensor.
  struct Run {
    std::int64_t in_first;
    std::int64_t in_second;
    std::int64_t size;
  };

  Overlap(const Region& first, const Region& second);

  Shape shape() const;
  std::int64_t volume() const;

  std::vector<std::vector<Run>> runs;  // There is a list of runs for each dimension.
};

// The coordinates of a mesh are numbered row-major.
Shape coordinate_at(std::int64_t index, const Shape& mesh_shape);

}  // namespace shardwise
