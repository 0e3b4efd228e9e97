#pragma once

// A rule says how the dimensions of an op's operands correspond, as an einsum does. It never sees a
// mesh: `propagate` turns a rule and the inputs' layouts into the layouts that the op runs on.

#include <cstdint>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "shardwise/layout/layout.h"

namespace shardwise {

// Dimensions with the same *factor* are split alike. An output that lacks a split factor is
// partial.
struct Dim {
  static constexpr int kWhole = -1;

  int factor = kWhole;
  // How many neighbouring indices belong to one index of the factor: 4 for the 24 of (6, 4) -> 24.
  std::int64_t stretch = 1;
  // How many times the dimension runs through the factor: 6 for that 24, if the factor is the 4.
  std::int64_t repeats = 1;

  // The factor's split, if this dimension's `split` amounts to one.
  std::optional<Split> factor_split(const Split& split) const;
};
using Dims = std::vector<Dim>;

// Factors 0, 1, ..., rank - 1.
Dims distinct_dims(std::int64_t rank);
bool has_factor(const Dims& dims, int factor);

struct Rule {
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
  // The op's kernel cannot take a shard with no elements.
  bool needs_elements = false;
  // Inputs that are added to a sum over a factor, and so must count once among its parts.
  std::vector<int> addends{};
  // Outputs that are the same on every rank, whatever is split.
  std::vector<int> constants{};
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
// moves. A factor whose dimensions differ in size stays whole, for the op to accept or refuse.
Propagation propagate(const Rule& rule, std::span<const OperandInfo> inputs);

}  // namespace shardwise
