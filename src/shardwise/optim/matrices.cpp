#include "shardwise/optim/matrices.h"

#include <algorithm>

#include <c10/util/Exception.h>
#include <c10/util/accumulate.h>

#include "shardwise/layout/region.h"

namespace shardwise::optim {
namespace {

std::vector<Interval> parts_of(const Shape& shape, std::int64_t dim, const Shape& ratio) {
  TORCH_CHECK_VALUE(
      !ratio.empty() && std::ranges::min(ratio) > 0 && std::ranges::max(ratio) <= INT32_MAX,
      "split must be positive sizes below 2**31, got ", to_string(ratio));
  const std::int64_t total = c10::sum_integers(ratio);
  std::vector<Interval> parts;
  std::int64_t start = 0;
  for (const std::int64_t share : ratio) {
    TORCH_CHECK_VALUE(shape[dim] * share % total == 0, "dimension ", dim,
                      " of a parameter of shape ", to_string(shape),
                      " cannot be split in the ratio ", to_string(ratio),
                      "; check split and split_dim");
    parts.push_back({start, start + (shape[dim] * share / total)});
    start = parts.back().stop;
  }
  return parts;
}

}  // namespace

std::vector<Matrix> matrices_of(const Shape& shape, const Reading& reading) {
  const std::int64_t rank = std::ssize(shape);
  TORCH_CHECK_VALUE(rank >= 2, "Muon takes only matrices, got a parameter of shape ",
                    to_string(shape), "; give it to AdamW, as muon_with_adamw does");
  const std::int64_t row_dim = reading.is_kernel.value_or(rank >= 4) ? 0 : rank - 2;
  const std::int64_t split_dim = row_dim + (reading.splits_columns ? 1 : 0);
  const std::vector<Interval> parts = parts_of(shape, split_dim, reading.parts);
  if (c10::multiply_integers(shape) == 0) return {};

  const Shape batch(shape.begin(), shape.begin() + row_dim);
  std::vector<Matrix> matrices;
  for (std::int64_t index = 0; index < c10::multiply_integers(batch); ++index) {
    plan::Box box;
    for (const std::int64_t at : coordinate_at(index, batch)) box.push_back({at, at + 1});
    for (std::int64_t dim = row_dim; dim < rank; ++dim) box.push_back({0, shape[dim]});
    for (const Interval& part : parts) {
      box[split_dim] = part;
      const std::int64_t rows = box[row_dim].size();
      matrices.push_back({box, rows, plan::volume_of(box) / rows});
    }
  }
  return matrices;
}

}  // namespace shardwise::optim
