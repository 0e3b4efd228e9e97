#include "shardwise/plan/tensor_splits.h"

#include <algorithm>

namespace shardwise::tensor_splits {
namespace {

// Grouped products take rows that are multiples of 16 bytes long.
constexpr std::int64_t kExpertUnit = 8;

// Where the model has no plan, layers are column-parallel until one returns to their inputs' width.
std::vector<LinearSplit> choose_kinds(std::span<const Linear> linears) {
  std::vector<LinearSplit> splits;
  std::optional<std::int64_t> width;  // This is the width of the present sublayer's input.
  for (const Linear& linear : linears) {
    if (linear.kind) {
      splits.push_back({*linear.kind});
    } else if (!width || (linear.inputs == *width &&
                          (linear.outputs != *width || linear.is_input_projection))) {
      width = linear.inputs;
      splits.push_back({Kind::kColumn});
    } else {
      width.reset();
      splits.push_back({Kind::kRow});
    }
  }
  return splits;
}

// How many heads have `width` features together, or 0 if `linear` is in no such attention.
std::int64_t count_heads(const Linear& linear, std::int64_t width) {
  if (width == 0) return 0;
  if (linear.head_size > 0 && width % linear.head_size == 0) return width / linear.head_size;
  return linear.heads > 0 && width % linear.heads == 0 ? linear.heads : 0;
}

// The splits of the column-parallel layers that feed a row-parallel one, and the groups into which
// that one's inputs fall.
struct Sublayer {
  std::vector<LinearSplit> columns;
  std::optional<std::int64_t> groups{};
};

Sublayer split_mlp(const Shape& outputs, std::int64_t width) {
  const bool has_gate_and_up = outputs == Shape{2 * width};
  return {std::vector(outputs.size(), LinearSplit{.equal_parts = has_gate_and_up ? 2 : 1})};
}

Sublayer split_attention(const Shape& outputs, std::int64_t width, std::int64_t heads,
                         bool is_interleaved, int ranks) {
  const std::int64_t size = width / heads;
  const std::int64_t surplus = outputs[0] - width;
  const bool is_fused = outputs.size() == 1 && surplus > 0 && surplus % (2 * size) == 0;
  const Shape widths = is_fused ? Shape{width, surplus / 2, surplus / 2} : outputs;
  std::int64_t key_heads = heads;
  for (const std::int64_t one : widths) {
    if (one > 0 && one % size == 0 && width % one == 0) key_heads = std::min(key_heads, one / size);
  }
  // Query heads stay with their key head if the ranks then get equally many, or if one weight has
  // both.
  const bool follows_keys = key_heads % ranks == 0 || (is_fused && key_heads >= ranks);
  const std::int64_t groups = follows_keys ? key_heads : heads;

  const auto split_of = [&](const Shape& parts) -> LinearSplit {
    const auto has_whole_heads = [&](std::int64_t part) {
      return part % groups == 0 && part / groups >= size;
    };
    if (groups < ranks || !std::ranges::all_of(parts, has_whole_heads)) return {Kind::kGathered};
    return {.parts = parts.size() == 1 || is_interleaved ? Shape() : parts, .groups = groups};
  };
  Sublayer sublayer;
  if (groups >= ranks) sublayer.groups = groups;
  for (const std::int64_t one : outputs) {
    sublayer.columns.push_back(split_of(is_fused ? widths : Shape{one}));
  }
  return sublayer;
}

Sublayer split_sublayer(const std::vector<Linear>& columns, std::int64_t width, int ranks) {
  Shape outputs;
  for (const Linear& column : columns) outputs.push_back(column.outputs);
  const std::int64_t heads = columns.empty() ? 0 : count_heads(columns[0], width);
  return heads == 0 ? split_mlp(outputs, width)
                    : split_attention(outputs, width, heads, columns[0].is_interleaved, ranks);
}

}  // namespace

std::vector<LinearSplit> split_linears(std::span<const Linear> linears, int ranks) {
  std::vector<LinearSplit> splits = choose_kinds(linears);
  std::vector<Linear> columns;  // No row-parallel layer has taken the outputs of these yet.
  std::vector<std::size_t> places;
  for (std::size_t index = 0; index < linears.size(); ++index) {
    if (splits[index].kind == Kind::kColumn) {
      columns.push_back(linears[index]);
      places.push_back(index);
    } else if (splits[index].kind == Kind::kRow) {
      const Sublayer sublayer = split_sublayer(columns, linears[index].inputs, ranks);
      for (std::size_t i = 0; i < places.size(); ++i) splits[places[i]] = sublayer.columns[i];
      splits[index].groups = sublayer.groups;
      columns.clear();
      places.clear();
    }
  }
  return splits;
}

std::vector<std::optional<StackSplit>> split_experts(std::span<const Shape> stacks,
                                                     std::int64_t hidden) {
  std::vector<std::optional<StackSplit>> splits(stacks.size());
  std::vector<std::size_t> chosen;
  for (std::size_t index = 0; index < stacks.size(); ++index) {
    if (std::ranges::count(std::span(stacks[index]).subspan(1), hidden) > 0)
      chosen.push_back(index);
  }
  if (chosen.size() == 1) splits[chosen[0]] = StackSplit{1, {stacks[chosen[0]].at(1)}};
  if (chosen.size() < 2) return splits;

  // The matrices are laid out as a linear layer's weight is, unless their shapes show otherwise.
  const Shape& down = stacks[chosen.back()];
  const bool is_transposed = stacks[chosen.front()].at(2) != hidden || down.at(1) != hidden;
  const std::int64_t inner = down.at(is_transposed ? 1 : 2);
  for (const std::size_t index : chosen) {
    const int dim = (index == chosen.back()) != is_transposed ? 2 : 1;
    const std::int64_t size = stacks[index].at(dim);
    if (inner == 0 || size % inner != 0) continue;
    StackSplit& split = splits[index].emplace(StackSplit{dim, Shape(size / inner, inner)});
    if (inner % kExpertUnit == 0) split.groups = inner / kExpertUnit;
  }
  return splits;
}

}  // namespace shardwise::tensor_splits
