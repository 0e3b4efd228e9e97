#pragma once

#include <cstdint>
#include <span>
#include <string>
#include <utility>
#include <vector>

namespace shardwise::pipeline {

// The name of an input that is one tensor, and its rows.
using WholeInput = std::pair<std::string, std::int64_t>;
// The name of an input that is a list with a tensor for each microbatch, and the rows of each.
using SplitInput = std::pair<std::string, std::vector<std::int64_t>>;

// The rows of each of at most `most` microbatches: those of the lists if there are any, and else
// even shares. An input of one row serves all microbatches. Throws std::invalid_argument if the
// inputs do not agree.
std::vector<std::int64_t> microbatch_sizes(std::span<const WholeInput> tensors,
                                           std::span<const SplitInput> lists, int most);

}  // namespace shardwise::pipeline
