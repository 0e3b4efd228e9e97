#pragma once

// A rule says how the dimensions of an op's operands correspond, as an einsum does. It never sees a
// mesh: `propagate` turns a rule and the inputs' layouts into the layouts that the op runs on.

#include <cstdint>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "shardwise/layout/layout.h"

namespace shardwise {

// Dimensions with the same *factor* are split alike. A factor that no output has is reduced away.
struct Dim {
  static constexpr int kWhole = -1;

  int factor = kWhole;
  // How many neighbouring indices belong to one index of the factor: 4 for the 24 of (6, 4) -> 24.
  std::int64_t stretch = 1;
};
using Dims = std::vector<Dim>;

// Factors 0, 1, ..., rank - 1.
Dims distinct_dims(std::int64_t rank);

struct Rule {
  // From einsum notation such as "mk,kn->mn", with '*' for a dimension that must be whole.
  static Rule parse(std::string_view notation);

  std::vector<Dims> inputs{};
  std::vector<Dims> outputs{};
  // How the results for the pieces of a reduced factor combine.
  Reduction reduction = Reduction::kSum;
  // Sets of inputs in which the op is jointly linear: {{0, 1}} for add, {{0}, {1}} for mul.
  std::vector<std::vector<int>> linear{};
  // The op only rearranges the elements of input 0, so it commutes with any reduction.
  bool rearranges = false;
  // The op takes shape and dtype from its inputs, and no values.
  bool ignores_values = false;
};

// "ab,bc->ac"
std::string to_string(const Rule& rule);

struct OperandInfo {
  Layout layout;
  Shape shape;
  bool is_written = false;
};

struct Propagation {
  std::vector<Layout> inputs;
  std::vector<Layout> outputs;
};

// Keeps the splits of written inputs, and otherwise of the largest ones, so that the least data
// moves. Throws std::invalid_argument if dimensions with one factor differ in size.
Propagation propagate(const Rule& rule, std::span<const OperandInfo> inputs);

}  // namespace shardwise
