#include "shardwise/layout/rule.h"

#include <algorithm>
#include <map>
#include <numeric>
#include <set>
#include <stdexcept>
#include <utility>

namespace shardwise {
namespace {

std::vector<Dims> parse_operands(std::string_view text) {
  std::vector<Dims> operands(1);
  for (const char letter : text) {
    if (letter == ',') {
      operands.emplace_back();
    } else {
      operands.back().push_back({.factor = letter == '*' ? Dim::kWhole : letter - 'a'});
    }
  }
  return operands;
}

std::string print_operands(const std::vector<Dims>& operands) {
  std::string text;
  for (const Dims& dims : operands) {
    if (&dims != operands.data()) text += ',';
    for (const auto& [factor, stretch] : dims) {
      text += factor == Dim::kWhole ? '*' : static_cast<char>('a' + factor);
      if (stretch != 1) text += std::to_string(stretch);
    }
  }
  return text;
}

bool has_factor(const Dims& dims, int factor) {
  return std::ranges::count(dims, factor, &Dim::factor) > 0;
}

void check_sizes(const Rule& rule, std::span<const OperandInfo> inputs) {
  std::map<int, std::pair<std::int64_t, const Shape*>> seen;
  for (std::size_t i = 0; i < inputs.size(); ++i) {
    const Shape& shape = inputs[i].shape;
    for (std::size_t dim = 0; dim < shape.size(); ++dim) {
      const auto [factor, stretch] = rule.inputs[i].at(dim);
      if (factor == Dim::kWhole) continue;
      const std::int64_t size = shape[dim] / stretch;
      const auto& [expected, other] = seen.try_emplace(factor, size, &shape).first->second;
      if (size != expected) {
        throw std::invalid_argument("shapes " + to_string(*other) + " and " + to_string(shape) +
                                    " do not fit together as " + to_string(rule));
      }
    }
  }
}

// Decides, input by input, what each mesh dimension is used for.
class Planner {
 public:
  Planner(const Rule& rule, std::span<const OperandInfo> inputs)
      : rule_(rule), inputs_(inputs), input_partials_(inputs.size()) {
    std::vector<std::size_t> order(inputs.size());
    std::iota(order.begin(), order.end(), 0);
    std::ranges::stable_sort(order, std::greater(), [&](std::size_t i) {
      const Shape& shape = inputs[i].shape;
      return std::pair(inputs[i].is_written,
                       std::reduce(shape.begin(), shape.end(), std::int64_t{1}, std::multiplies()));
    });
    for (const std::size_t i : order) {
      keep_splits(i);
      // Splitting a written input further would only have to be undone afterwards.
      if (inputs[i].is_written) {
        for (const Dim& dim : rule.inputs[i]) settled_.insert(dim.factor);
      }
    }
    for (const std::size_t i : order) keep_partials(i);
  }

  Propagation result() const {
    Propagation result;
    for (std::size_t i = 0; i < inputs_.size(); ++i) {
      result.inputs.push_back(rule_.ignores_values
                                  ? inputs_[i].layout
                                  : Layout(splits_for(rule_.inputs[i]), input_partials_[i]));
    }
    for (const Dims& dims : rule_.outputs) {
      result.outputs.emplace_back(splits_for(dims), output_partials_);
    }
    return result;
  }

 private:
  void keep_splits(std::size_t input) {
    for (const auto& [dim, split] : inputs_[input].layout.splits()) {
      const auto [factor, stretch] = rule_.inputs[input][dim];
      const auto is_taken = [&](const Split::Axis& axis) { return taken_.contains(axis.mesh_dim); };
      if (settled_.contains(factor) || std::ranges::any_of(split.axes(), is_taken)) continue;
      const bool is_reduced = std::ranges::none_of(
          rule_.outputs, [&](const Dims& dims) { return has_factor(dims, factor); });
      // Nothing has a sum, but no maximum.
      if (is_reduced && rule_.reduction != Reduction::kSum && split.leaves_an_owner_empty()) {
        continue;
      }
      auto shrunk = split.shrunk(stretch);
      if (!shrunk) continue;
      factor_splits_.emplace(factor, std::move(*shrunk));
      settled_.insert(factor);
      for (const Split::Axis& axis : split.axes()) {
        taken_.insert(axis.mesh_dim);
        if (is_reduced) output_partials_[axis.mesh_dim] = rule_.reduction;
      }
    }
  }

  void keep_partials(std::size_t input) {
    for (const auto& [mesh_dim, reduction] : inputs_[input].layout.partials()) {
      if (taken_.contains(mesh_dim)) continue;
      for (const int carrier : carriers(mesh_dim, reduction)) {
        input_partials_[carrier][mesh_dim] = output_partials_[mesh_dim] = reduction;
        taken_.insert(mesh_dim);
      }
    }
  }

  // The inputs through which a pending reduction passes to the outputs, if any.
  std::vector<int> carriers(int mesh_dim, Reduction reduction) const {
    const auto is_pending = [&](int input) {
      const auto& partials = inputs_[input].layout.partials();
      return partials.contains(mesh_dim) && partials.at(mesh_dim) == reduction;
    };
    if (rule_.rearranges && is_pending(0)) return {0};
    if (reduction != Reduction::kSum && reduction != Reduction::kAvg) return {};
    for (const std::vector<int>& set : rule_.linear) {
      if (std::ranges::all_of(set, is_pending) && covers_written_inputs(set)) return set;
    }
    return {};
  }

  // A partial result cannot be written into an input that is not partial.
  bool covers_written_inputs(const std::vector<int>& set) const {
    for (int input = 0; input < std::ssize(inputs_); ++input) {
      if (inputs_[input].is_written && std::ranges::count(set, input) == 0) return false;
    }
    return true;
  }

  Layout::Splits splits_for(const Dims& dims) const {
    Layout::Splits splits;
    for (std::int64_t dim = 0; dim < std::ssize(dims); ++dim) {
      const auto found = factor_splits_.find(dims[dim].factor);
      if (found != factor_splits_.end()) {
        splits.emplace(dim, found->second.stretched(dims[dim].stretch));
      }
    }
    return splits;
  }

  const Rule& rule_;
  std::span<const OperandInfo> inputs_;
  std::map<int, Split> factor_splits_;
  std::set<int> settled_{Dim::kWhole};  // Factors whose split, or lack of one, is decided.
  std::set<int> taken_;                 // Mesh dimensions that have a use.
  std::vector<Layout::Partials> input_partials_;
  Layout::Partials output_partials_;
};

}  // namespace

Dims distinct_dims(std::int64_t rank) {
  Dims dims;
  for (int factor = 0; factor < rank; ++factor) dims.push_back({.factor = factor});
  return dims;
}

Rule Rule::parse(std::string_view notation) {
  const std::size_t arrow = notation.find("->");
  if (arrow == std::string_view::npos ||
      notation.find_first_not_of("abcdefghijklmnopqrstuvwxyz*,->") != std::string_view::npos) {
    throw std::invalid_argument("a rule reads like 'mk,kn->mn', got '" + std::string(notation) +
                                "'");
  }
  return {.inputs = parse_operands(notation.substr(0, arrow)),
          .outputs = parse_operands(notation.substr(arrow + 2))};
}

std::string to_string(const Rule& rule) {
  return print_operands(rule.inputs) + "->" + print_operands(rule.outputs);
}

Propagation propagate(const Rule& rule, std::span<const OperandInfo> inputs) {
  check_sizes(rule, inputs);
  return Planner(rule, inputs).result();
}

}  // namespace shardwise
