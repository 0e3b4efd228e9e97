#pragma once

// Chooses how tensor parallelism splits the weights of one block. A wrong guess costs speed, and
// never changes a result.

#include <cstdint>
#include <optional>
#include <span>
#include <vector>

#include "shardwise/layout/placement.h"

namespace shardwise::tensor_splits {

enum class Kind : std::uint8_t {
  kColumn,    // The outputs are split, and stay so until a row-parallel layer takes them.
  kGathered,  // The outputs are split, and gathered at once.
  kRow,       // The inputs are split.
};

struct Linear {
  std::int64_t inputs = 0;
  std::int64_t outputs = 0;
  std::optional<Kind> kind{};        // This is set if the model has its own plan for the layer.
  bool is_input_projection = false;  // Its name is that of a query, key, value, gate or up layer.
  bool is_interleaved = false;       // If fused, it has each head's query, key and value together.
  // These describe the attention that the layer belongs to, and are 0 if unknown.
  std::int64_t heads = 0;
  std::int64_t head_size = 0;
};

struct LinearSplit {
  Kind kind = Kind::kColumn;
  // A fused weight has several parts, each of which is split by itself. They are `equal_parts` in
  // number, unless `parts` has their sizes.
  std::int64_t equal_parts = 1;
  Shape parts{};
  std::optional<std::int64_t> groups{};  // The heads of each part, which ranks get whole.
};

// A split for each of a block's linear layers, which are given in the order in which they run.
std::vector<LinearSplit> split_linears(std::span<const Linear> linears, int ranks);

struct StackSplit {
  int dim = 1;
  Shape parts{};
  std::optional<std::int64_t> groups{};
};

// Splits experts along their inner width, as one MLP is. `stacks` are the shapes of their weights,
// each with a matrix for every expert, and `hidden` is the block's width. A weight that gets no
// split stays whole.
std::vector<std::optional<StackSplit>> split_experts(std::span<const Shape> stacks,
                                                     std::int64_t hidden);

}  // namespace shardwise::tensor_splits
