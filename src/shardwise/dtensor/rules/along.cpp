// Ops that work along some dimensions, which must be whole, and treat the others alike.

#include <ATen/WrapDimUtils.h>

#include "shardwise/dtensor/redistribute.h"
#include "shardwise/dtensor/rules/rules.h"

namespace shardwise::dtensor::rules {
namespace {

Dims whole_at(std::int64_t rank, const Shape& named) {
  Dims dims = distinct_dims(rank);
  for (const std::int64_t dim : named) {
    const std::int64_t wrapped = at::maybe_wrap_dim(dim, rank);
    if (rank > 0) dims[wrapped] = {};
  }
  return dims;
}

// Operands of another rank than `dims`, such as an index vector, are whole.
Rule alike(const Call& call, const Dims& dims) {
  Rule rule{.outputs = std::vector(call.schema().returns().size(), dims)};
  for (const Operand& operand : call.operands()) {
    rule.inputs.push_back(operand.tensor.dim() == std::ssize(dims) ? dims
                                                                   : Dims(operand.tensor.dim()));
  }
  return rule;
}

Rule along(const Call& call) {
  return alike(call, whole_at(call.self().dim(), {call.argument("dim").toInt()}));
}

std::optional<Rule> along_listed(const Call& call) {
  const Shape named = call.argument("dims").toIntVector();
  if (named.empty()) return std::nullopt;  // The tensor counts as flat.
  return alike(call, whole_at(call.self().dim(), named));
}

// An empty vector may stand among tensors of any rank.
std::int64_t joined_rank(const Call& call) {
  std::int64_t rank = 0;
  for (const Operand& operand : call.operands()) rank = std::max(rank, operand.tensor.dim());
  return rank;
}

Rule cat(const Call& call) {
  return alike(call, whole_at(joined_rank(call), {call.argument("dim").toInt()}));
}

// Pieces that are split along the joined dimension stay where they are, as do those of a slice.
bool cat_in_place(Call& call) {
  const Contents* first = call.operands().front().contents;
  if (first == nullptr || call.self().dim() == 0) return false;
  if (call.self().dim() != joined_rank(call)) return false;
  const std::int64_t dim = call.dim();
  if (first->layout.split_of(dim) == nullptr) return false;

  Shape shape = call.self().sizes().vec();
  Split joined = first->layout.split_of(dim)->sliced({});
  for (const Operand& piece : call.operands()) {
    const Split* split = piece.layout().split_of(dim);
    if (split == nullptr || !split->has_axes_of(joined)) return false;
    shape[dim] = split->length();
    if (piece.contents->mesh != first->mesh || piece.tensor.sizes() != shape ||
        piece.layout() != first->layout.with(dim, *split)) {
      return false;
    }
    joined = joined.followed_by(*split);
  }
  std::vector<at::Tensor> locals;
  for (const Operand& piece : call.operands()) {
    locals.push_back(piece_of(piece.tensor, first->mesh, piece.layout()));
  }
  shape[dim] = joined.length();
  Contents result{at::cat(locals, dim).contiguous(), first->mesh, first->layout.with(dim, joined)};
  result.is_data_parallel = first->is_data_parallel && at::GradMode::is_enabled();
  call.finish({wrap(std::move(result), Geometry::dense(shape))});
  return true;
}

Rule stack(const Call& call) {
  Rule rule = alike(call, distinct_dims(call.self().dim()));
  const auto dim = at::maybe_wrap_dim(call.argument("dim").toInt(), call.self().dim() + 1);
  rule.outputs[0].emplace(rule.outputs[0].begin() + dim);
  return rule;
}

Rule pad(const Call& call) {
  const Shape widths = call.argument("pad").toIntVector();
  Shape padded;
  for (std::int64_t i = 0; i < std::ssize(widths); ++i) {
    if (widths[i] != 0) padded.push_back(-1 - (i / 2));
  }
  Rule rule = alike(call, whole_at(call.self().dim(), padded));
  rule.needs_elements = true;
  return rule;
}

Rule repeat(const Call& call) {
  const Shape counts = call.argument("repeats").toIntVector();
  Shape repeated;
  for (std::int64_t dim = -1; dim >= -std::min(call.self().dim(), std::ssize(counts)); --dim) {
    if (counts.end()[dim] != 1) repeated.push_back(dim);
  }
  Rule rule = alike(call, whole_at(call.self().dim(), repeated));
  Dims& output = rule.outputs[0];
  if (counts.size() > output.size())
    output.insert(output.begin(), counts.size() - output.size(), {});
  return rule;
}

// The gradient gets back the dimension that was selected from.
Rule select_backward(const Call& call) {
  Rule rule = stack(call);
  rule.linear = {{0}};
  return rule;
}

// The first `batch` dimensions are samples. Weights and their gradients have none of them.
Rule normalization(const Call& call) {
  const auto features = std::ssize(call.argument("normalized_shape").toListRef());
  const std::int64_t rank = call.self().dim();
  Dims sampled = distinct_dims(std::max<std::int64_t>(rank - features, 0));
  sampled.resize(rank);
  Rule rule = alike(call, sampled);
  rule.needs_elements = true;
  if (call.schema().name().ends_with("_backward")) {
    std::fill(rule.outputs.begin() + 1, rule.outputs.end(), Dims(features));
  }
  return rule;
}

}  // namespace

void add_along_rules(Table& table) {
  table.add(
      {"_softmax", "_log_softmax", "_safe_softmax", "_softmax_backward_data",
       "_log_softmax_backward_data", "cumsum", "cumprod", "cumsum_", "cumprod_", "logcumsumexp",
       "sort.", "sort.stable", "topk", "glu", "glu_backward", "slice_backward", "slice_scatter"},
      along);
  table.add({"flip", "roll"}, along_listed);
  table.add({"cat"}, cat);
  table.decompose({"cat"}, cat_in_place);
  table.add({"stack"}, stack);
  table.add({"select_backward"}, select_backward);
  table.add({"constant_pad_nd"}, pad);
  table.add({"repeat"}, repeat);
  table.add({"native_layer_norm", "native_layer_norm_backward", "_fused_rms_norm",
             "_fused_rms_norm_backward"},
            normalization);
  table.mark_contiguous({"_softmax", "_log_softmax", "_safe_softmax", "_softmax_backward_data",
                         "_log_softmax_backward_data", "cumsum", "cumprod", "logcumsumexp", "topk",
                         "cat", "stack", "constant_pad_nd", "repeat", "native_layer_norm",
                         "native_layer_norm_backward", "slice_backward", "select_backward"});
}

}  // namespace shardwise::dtensor::rules
