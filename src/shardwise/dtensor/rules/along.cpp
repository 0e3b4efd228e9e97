// Ops that work along some dimensions, which must be whole, and treat the others alike.

#include <ATen/WrapDimUtils.h>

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

Rule cat(const Call& call) {
  std::int64_t rank = 0;  // An empty vector may stand among tensors of any rank.
  for (const Operand& operand : call.operands()) rank = std::max(rank, operand.tensor.dim());
  return alike(call, whole_at(rank, {call.argument("dim").toInt()}));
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

// By batch and by head, with the heads of one key-value group kept together.
std::optional<Rule> attention(const Call& call) {
  const at::Tensor& query = call.argument("query").toTensor();
  const at::Tensor& key = call.argument("key").toTensor();
  if (query.dim() != 4 || key.dim() != 4 || key.size(1) == 0 || query.size(1) % key.size(1) != 0) {
    return std::nullopt;
  }
  const auto dims_of = [&](const at::Tensor& tensor, bool is_mask) {
    Dims dims(tensor.dim());
    if (tensor.dim() < (is_mask ? 4 : 3)) return dims;
    if (tensor.size(0) == query.size(0)) dims[0] = {.factor = 0};
    if (tensor.size(1) == query.size(1) || tensor.size(1) == key.size(1)) {
      dims[1] = {.factor = 1, .stretch = tensor.size(1) / key.size(1)};
    }
    return dims;
  };

  Rule rule{.needs_elements = true};
  Dims mask;
  for (const Operand& operand : call.operands()) {
    const bool is_mask = call.schema().arguments()[operand.argument].name().starts_with("attn_");
    if (is_mask && operand.tensor.dim() == 3) return std::nullopt;
    rule.inputs.push_back(dims_of(operand.tensor, is_mask));
    if (is_mask) mask = rule.inputs.back();
  }
  const Dims queries = dims_of(query, /*is_mask=*/false);
  if (call.schema().name().ends_with("_backward")) {
    rule.outputs = {queries, dims_of(key, /*is_mask=*/false), dims_of(key, /*is_mask=*/false),
                    mask};
  } else {
    // After the output and the log-sum-exp come seeds and the like, which backward gets back.
    rule.outputs = {queries, {queries.begin(), queries.begin() + 3}, {}};
    rule.constants = {2};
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
  table.add({"stack"}, stack);
  table.add({"select_backward"}, select_backward);
  table.add({"constant_pad_nd"}, pad);
  table.add({"repeat"}, repeat);
  table.add({"native_layer_norm", "native_layer_norm_backward", "_fused_rms_norm",
             "_fused_rms_norm_backward"},
            normalization);
  table.add({"_scaled_dot_product_flash_attention_for_cpu",
             "_scaled_dot_product_flash_attention_for_cpu_backward",
             "_scaled_dot_product_flash_attention.", "_scaled_dot_product_flash_attention_backward",
             "_scaled_dot_product_efficient_attention",
             "_scaled_dot_product_efficient_attention_backward",
             "_scaled_dot_product_cudnn_attention", "_scaled_dot_product_cudnn_attention_backward"},
            attention);
  table.mark_contiguous({"_softmax", "_log_softmax", "_safe_softmax", "_softmax_backward_data",
                         "_log_softmax_backward_data", "cumsum", "cumprod", "logcumsumexp", "topk",
                         "cat", "stack", "constant_pad_nd", "repeat", "native_layer_norm",
                         "native_layer_norm_backward", "slice_backward", "select_backward"});
}

}  // namespace shardwise::dtensor::rules
