#include "shardwise/layout/region.h"

#include <algorithm>
#include <functional>
#include <numeric>

namespace shardwise {
namespace {

std::int64_t product(const Shape& shape) {
  return std::reduce(shape.begin(), shape.end(), std::int64_t{1}, std::multiplies());
}

std::vector<Overlap::Run> common_runs(std::span<const Interval> first,
                                      std::span<const Interval> second) {
  std::vector<Overlap::Run> runs;
  std::int64_t first_passed = 0;
  std::int64_t second_passed = 0;
  while (!first.empty() && !second.empty()) {
    const Interval a = first.front();
    const Interval b = second.front();
    const Interval common{std::max(a.start, b.start), std::min(a.stop, b.stop)};
    if (common.size() > 0) {
      runs.push_back({first_passed + common.start - a.start, second_passed + common.start - b.start,
                      common.size()});
    }
    if (a.stop <= b.stop) {
      first_passed += a.size();
      first = first.subspan(1);
    } else {
      second_passed += b.size();
      second = second.subspan(1);
    }
  }
  return runs;
}

}  // namespace

Region::Region(const Layout& layout, const Shape& shape, std::span<const std::int64_t> coordinate) {
  for (std::int64_t dim = 0; dim < std::ssize(shape); ++dim) {
    const Split* split = layout.split_of(dim);
    intervals.push_back(split == nullptr ? std::vector<Interval>{{0, shape[dim]}}
                                         : split->intervals_of(split->owner_at(coordinate)));
  }
}

Shape Region::local_shape() const {
  Shape shape(intervals.size());
  for (std::size_t dim = 0; dim < shape.size(); ++dim) {
    for (const Interval& interval : intervals[dim]) shape[dim] += interval.size();
  }
  return shape;
}

std::int64_t Region::volume() const { return product(local_shape()); }

Overlap::Overlap(const Region& first, const Region& second) {
  for (std::size_t dim = 0; dim < first.intervals.size(); ++dim) {
    runs.push_back(common_runs(first.intervals[dim], second.intervals[dim]));
  }
}

Shape Overlap::shape() const {
  Shape shape(runs.size());
  for (std::size_t dim = 0; dim < shape.size(); ++dim) {
    for (const Run& run : runs[dim]) shape[dim] += run.size;
  }
  return shape;
}

std::int64_t Overlap::volume() const { return product(shape()); }

Shape coordinate_at(std::int64_t index, const Shape& mesh_shape) {
  Shape coordinate(mesh_shape.size());
  for (std::size_t dim = coordinate.size(); dim-- > 0; index /= mesh_shape[dim]) {
    coordinate[dim] = index % mesh_shape[dim];
  }
  return coordinate;
}

}  // namespace shardwise
