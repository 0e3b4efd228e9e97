// An index is global, so the dimension that it points into must be whole.

#include <algorithm>

#include <ATen/ExpandUtils.h>

#include "shardwise/dtensor/rules/rules.h"

namespace shardwise::dtensor::rules {
namespace {

std::optional<Rule> scatter(const Call& call) {
  Dims dims = distinct_dims(call.self().dim());
  const auto has_rank = [&](const Operand& operand) {
    return operand.tensor.dim() == std::ssize(dims);
  };
  if (dims.empty() || !std::ranges::all_of(call.operands(), has_rank)) return std::nullopt;
  dims[call.dim()] = {};
  return Rule{.inputs = std::vector(call.operands().size(), dims), .outputs = {dims}};
}

// A gather's index may be split along `dim` too, unlike a scatter's.
std::optional<Rule> gather(const Call& call) {
  std::optional<Rule> rule = scatter(call);
  if (rule) rule->outputs[0] = rule->inputs[1] = distinct_dims(call.self().dim());
  return rule;
}

// The operands are `self`, a vector of indices along `dim`, and maybe values.
std::optional<Rule> by_vector(const Call& call) {
  Dims dims = distinct_dims(call.self().dim());
  if (dims.empty()) return std::nullopt;
  dims[call.dim()] = {};
  Rule rule{.outputs = {dims}, .needs_elements = true};
  for (const Operand& operand : call.operands()) {
    const bool is_alike = operand.tensor.dim() == std::ssize(dims);
    rule.inputs.push_back(is_alike ? dims : Dims(operand.tensor.dim()));
  }
  rule.inputs[1].assign(rule.inputs[1].size(), {});
  return rule;
}

std::optional<Rule> index_select(const Call& call) {
  std::optional<Rule> rule = by_vector(call);
  if (rule && rule->inputs[1].size() == 1) {
    rule->outputs[0][call.dim()] = rule->inputs[1][0] = {.factor = static_cast<int>(call.dim())};
  }
  return rule;
}

// `dims` from the right, as far as `tensor` has them and does not broadcast.
Dims broadcast_into(const Dims& dims, const Shape& shape, const at::Tensor& tensor) {
  Dims own(tensor.dim());
  for (std::int64_t dim = -1; dim >= -std::min(tensor.dim(), std::ssize(dims)); --dim) {
    if (tensor.size(dim) == shape.end()[dim]) own.end()[dim] = dims.end()[dim];
  }
  return own;
}

// self[indices], and self[indices] = values. Only reading can be split along the indices.
std::optional<Rule> advanced(const Call& call) {
  const at::Tensor& self = call.self();
  const bool writes = !call.argument("values").isNone();
  const auto indices = call.operands().subspan(1, call.operands().size() - (writes ? 2 : 1));
  if (indices.empty() || indices.back().item >= self.dim()) return std::nullopt;

  Dims own = distinct_dims(self.dim());
  Shape index_shape;
  for (const Operand& index : indices) {
    // What a mask selects depends on its values.
    if (index.tensor.element_size() == 1) return std::nullopt;
    own[index.item] = {};
    index_shape = at::infer_size(index_shape, index.tensor.sizes());
  }
  Dims index_dims(index_shape.size());
  for (std::size_t i = 0; i < index_dims.size() && !writes; ++i) {
    index_dims[i] = {.factor = static_cast<int>(own.size() + i)};
  }

  // The indices' dimensions replace the indexed ones if those are neighbours, and else come first.
  Dims selected;
  Shape shape;
  for (const Dim& dim : own) {
    if (dim.factor == Dim::kWhole) continue;
    selected.push_back(dim);
    shape.push_back(self.size(dim.factor));
  }
  const bool are_neighbours = indices.back().item - indices.front().item + 1 == std::ssize(indices);
  const int place = are_neighbours ? indices.front().item : 0;
  selected.insert(selected.begin() + place, index_dims.begin(), index_dims.end());
  shape.insert(shape.begin() + place, index_shape.begin(), index_shape.end());

  Rule rule{.inputs = {own}, .outputs = {writes ? own : selected}, .needs_elements = true};
  for (const Operand& index : indices) {
    rule.inputs.push_back(broadcast_into(index_dims, index_shape, index.tensor));
  }
  if (writes) {
    const at::Tensor& values = call.operands().back().tensor;
    if (!at::is_expandable_to(values.sizes(), shape)) return std::nullopt;
    rule.inputs.push_back(broadcast_into(selected, shape, values));
  }
  return rule;
}

}  // namespace

void add_indexing_rules(Table& table) {
  table.add({"gather"}, gather);
  table.add(
      {"scatter", "scatter_", "scatter_add", "scatter_add_", "scatter_reduce", "scatter_reduce_"},
      scatter);
  table.add({"index_select"}, index_select);
  table.add({"index_add", "index_add_", "index_copy", "index_copy_", "index_fill", "index_fill_"},
            by_vector);
  table.add(
      {"index.Tensor", "_unsafe_index.Tensor", "index_put.", "index_put_.", "_index_put_impl_."},
      advanced);
  table.mark_contiguous({"gather", "index_select"});
}

}  // namespace shardwise::dtensor::rules
