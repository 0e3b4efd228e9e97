#include "shardwise/layout/rule.h"

#include <algorithm>
#include <map>
#include <numeric>
#include <set>
#include <utility>

namespace shardwise {
namespace {

// Factors get letters in the order they come.
std::string print_operands(const std::vector<Dims>& operands, std::vector<int>& lettered) {
  std::string text;
  for (const Dims& dims : operands) {
    if (&dims != operands.data()) text += ',';
    for (const auto& [factor, stretch, repeats] : dims) {
      if (factor != Dim::kWhole && std::ranges::count(lettered, factor) == 0)
        lettered.push_back(factor);
      const auto number = std::ranges::find(lettered, factor) - lettered.begin();
      const std::string letter(1, factor == Dim::kWhole ? '*' : static_cast<char>('a' + number));
      const auto count = [](std::int64_t n) { return n == 1 ? "" : std::to_string(n); };
      text +=
          stretch * repeats == 1 ? letter : "(" + (count(repeats) + letter) + count(stretch) + ")";
    }
  }
  return text;
}

// The factors that cannot be split: their dimensions differ in size.
std::set<int> misfits(const Rule& rule, std::span<const OperandInfo> inputs) {
  std::set<int> found{Dim::kWhole};
  std::map<int, std::int64_t> sizes;
  for (std::size_t i = 0; i < inputs.size(); ++i) {
    for (std::size_t dim = 0; dim < inputs[i].shape.size(); ++dim) {
      const auto [factor, stretch, repeats] = rule.inputs[i].at(dim);
      const std::int64_t size = inputs[i].shape[dim] / (stretch * repeats);
      if (sizes.try_emplace(factor, size).first->second != size) found.insert(factor);
    }
  }
  return found;
}

// Decides, input by input, what each mesh dimension is used for.
class Planner {
 public:
  Planner(const Rule& rule, std::span<const OperandInfo> inputs)
      : rule_(rule),
        inputs_(inputs),
        settled_(misfits(rule, inputs)),
        input_partials_(inputs.size()) {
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
    for (int i = 0; i < std::ssize(rule_.outputs); ++i) {
      const Dims& dims = rule_.outputs[i];
      result.outputs.push_back(std::ranges::count(rule_.constants, i) > 0
                                   ? Layout()
                                   : Layout(splits_for(dims), partials_for(dims)));
    }
    for (int i = 0; i < std::ssize(inputs_); ++i) {
      const bool is_addend = std::ranges::count(rule_.addends, i) > 0;
      result.inputs.push_back(
          rule_.ignores_values
              ? inputs_[i].layout
              : Layout(splits_for(rule_.inputs[i]),
                       is_addend ? result.outputs.front().partials() : input_partials_[i]));
    }
    return result;
  }

 private:
  void keep_splits(std::size_t input) {
    for (const auto& [dim, split] : inputs_[input].layout.splits()) {
      const Dim& own = rule_.inputs[input][dim];
      const auto is_taken = [&](const Split::Axis& axis) { return taken_.contains(axis.mesh_dim); };
      if (settled_.contains(own.factor) || std::ranges::any_of(split.axes(), is_taken)) continue;
      const bool is_reduced = std::ranges::none_of(
          rule_.outputs, [&](const Dims& dims) { return has_factor(dims, own.factor); });
      // An empty shard has a sum, but no maximum.
      const bool needs_elements =
          rule_.needs_elements || (is_reduced && rule_.reduction != Reduction::kSum);
      if (needs_elements && split.leaves_an_owner_empty()) continue;
      auto of_factor = own.factor_split(split);
      if (!of_factor) continue;
      factor_splits_.emplace(own.factor, std::move(*of_factor));
      settled_.insert(own.factor);
      for (const Split::Axis& axis : split.axes()) taken_.insert(axis.mesh_dim);
    }
  }

  Layout::Partials partials_for(const Dims& output) const {
    Layout::Partials partials = passed_partials_;
    for (const auto& [factor, split] : factor_splits_) {
      if (has_factor(output, factor)) continue;
      for (const Split::Axis& axis : split.axes()) partials[axis.mesh_dim] = rule_.reduction;
    }
    return partials;
  }

  void keep_partials(std::size_t input) {
    for (const auto& [mesh_dim, reduction] : inputs_[input].layout.partials()) {
      if (taken_.contains(mesh_dim)) continue;
      for (const int carrier : carriers(mesh_dim, reduction)) {
        input_partials_[carrier][mesh_dim] = passed_partials_[mesh_dim] = reduction;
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
        splits.emplace(dim, found->second.stretched(dims[dim].stretch).repeated(dims[dim].repeats));
      }
    }
    return splits;
  }

  const Rule& rule_;
  std::span<const OperandInfo> inputs_;
  std::map<int, Split> factor_splits_;
  std::set<int> settled_;  // Factors whose split, or lack of one, is decided.
  std::set<int> taken_;    // Mesh dimensions that have a use.
  std::vector<Layout::Partials> input_partials_;
  Layout::Partials passed_partials_;
};

}  // namespace

Dims distinct_dims(std::int64_t rank) {
  Dims dims;
  for (int factor = 0; factor < rank; ++factor) dims.push_back({.factor = factor});
  return dims;
}

bool has_factor(const Dims& dims, int factor) {
  return std::ranges::count(dims, factor, &Dim::factor) > 0;
}

std::optional<Split> Dim::factor_split(const Split& split) const {
  const std::optional<Split> once = split.period(repeats);
  return once ? once->shrunk(stretch) : std::nullopt;
}

std::string to_string(const Rule& rule) {
  std::vector<int> lettered;
  const std::string inputs = print_operands(rule.inputs, lettered);
  return inputs + "->" + print_operands(rule.outputs, lettered);
}

Propagation propagate(const Rule& rule, std::span<const OperandInfo> inputs) {
  return Planner(rule, inputs).result();
}

}  // namespace shardwise
