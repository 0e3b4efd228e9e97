#include "shardwise/plan/microbatch_sizes.h"

#include <algorithm>
#include <numeric>
#include <stdexcept>

#include "shardwise/plan/text.h"

namespace shardwise::pipeline {
namespace {

std::int64_t rows_in(const SplitInput& input) {
  return std::reduce(input.second.begin(), input.second.end());
}

SplitInput split_largest_evenly(std::span<const WholeInput> tensors, int most) {
  const auto largest = std::ranges::max_element(tensors, {}, &WholeInput::second);
  if (largest == tensors.end() || largest->second == 0) {
    throw std::invalid_argument("no rank has passed a tensor with rows to cut into microbatches");
  }
  const auto& [name, rows] = *largest;
  const std::int64_t count = std::min<std::int64_t>(rows, most);
  std::vector<std::int64_t> sizes(count, rows / count);
  std::fill_n(sizes.begin(), rows % count, (rows / count) + 1);
  return {name, sizes};
}

}  // namespace

std::vector<std::int64_t> microbatch_sizes(std::span<const WholeInput> tensors,
                                           std::span<const SplitInput> lists, int most) {
  const SplitInput largest = lists.empty() ? split_largest_evenly(tensors, most)
                                           : *std::ranges::max_element(lists, {}, rows_in);
  const auto& [source, sizes] = largest;
  if (std::ssize(sizes) > most) {
    const std::string count = std::to_string(sizes.size());
    throw std::invalid_argument(source + " is a list of " + count +
                                " microbatches, but the schedule has " + std::to_string(most) +
                                "; make it with microbatches=" + count);
  }
  const std::vector<std::int64_t> ones(sizes.size(), 1);
  const auto odd_list = std::ranges::find_if(lists, [&](const SplitInput& input) {
    return input.second != largest.second && input.second != ones;
  });
  if (odd_list != lists.end()) {
    throw std::invalid_argument(odd_list->first + " has microbatches of " +
                                bracketed(odd_list->second) + " rows, but " + source + " of " +
                                bracketed(sizes));
  }
  const std::int64_t rows = rows_in(largest);
  const auto odd_tensor = std::ranges::find_if(
      tensors, [&](const WholeInput& input) { return input.second != 1 && input.second != rows; });
  if (odd_tensor != tensors.end()) {
    throw std::invalid_argument(
        odd_tensor->first + " has " + std::to_string(odd_tensor->second) + " rows, but " + source +
        " has " + std::to_string(rows) +
        "; a tensor that is the same for all microbatches needs a first dimension of 1");
  }
  return sizes;
}

}  // namespace shardwise::pipeline
