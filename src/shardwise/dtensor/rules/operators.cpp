// The operators of ops/. Those that are composed of others, such as `linear`, need no rule.
// Attention has that of ATen's, in attention.cpp.

#include "shardwise/dtensor/redistribute.h"
#include "shardwise/dtensor/rules/rules.h"
#include "shardwise/kernels/quantization.h"
#include "shardwise/ops/linear_cross_entropy.h"
#include "shardwise/ops/quantization.h"

namespace shardwise::dtensor::rules {
namespace {

// These are the rules of mm and addmm, so that a layer communicates as it does under F.linear.
std::optional<Rule> product_rule(const Call& call) {
  static const RuleFunction kPlain = notated("mk,kn->mn", {.linear = {{0}, {1}}});
  static const RuleFunction kBiased = notated("mk,kn,n->mn", {.addends = {2}});
  return call.operands().size() == 2 ? kPlain(call) : kBiased(call);
}

// Likewise, but a quantised weight is split by whole blocks.
std::optional<Rule> frozen_product_rule(const Call& call) {
  const at::Tensor& weight = call.argument("weight").toTensor();
  const bool is_backward = call.argument("is_backward").toBool();
  const std::vector<std::int64_t> size = call.argument("size").toIntVector();
  if (call.self().dim() != 2 || size.size() != 2 || weight.dim() < 2) return std::nullopt;
  const Dim rows{.factor = 0};
  Dim outputs{.factor = 1};
  Dim inputs{.factor = 2};
  Dims of_weight{outputs, inputs};
  if (ops::is_quantized(weight)) {
    inputs.stretch = kernels::kQuantizedBlock;
    if ((is_backward ? size[1] : call.self().size(1)) % inputs.stretch != 0) {
      inputs = of_weight[1] = {};
    }
    if (weight.dim() == 2) outputs = of_weight[0] = {};
    of_weight.resize(weight.dim());
  }
  const Dim columns = is_backward ? inputs : outputs;
  Rule rule{.inputs = {{rows, is_backward ? outputs : inputs}, of_weight},
            .outputs = {{rows, columns}}};
  const auto add = [&](const char* name, const Dims& dims, bool is_addend) {
    if (call.argument(name).isNone()) return;
    if (is_addend) rule.addends.push_back(static_cast<int>(rule.inputs.size()));
    rule.inputs.push_back(dims);
  };
  add("bias", {columns}, /*is_addend=*/true);
  add("low_left", {rows, {}}, /*is_addend=*/true);
  add("low_right", {{}, columns}, /*is_addend=*/false);
  return rule;
}

// Under tensor parallelism each rank keeps its classes, and they exchange one number for each row.
bool loss_over_classes(Call& call) {
  const at::Tensor hidden = call.argument("hidden").toTensor();
  const at::Tensor weight = call.argument("weight").toTensor();
  const at::Tensor labels = call.argument("labels").toTensor();
  const auto bias = call.argument("bias").toOptional<at::Tensor>();
  const Split* classes =
      impl_of(weight) != nullptr ? contents_of(weight).layout.split_of(0) : nullptr;
  const bool fits = weight.dim() == 2 && hidden.dim() > 0 &&
                    labels.sizes() == hidden.sizes().slice(0, hidden.dim() - 1) &&
                    (!bias || bias->sizes().equals(weight.size(0)));
  if (classes == nullptr || classes->leaves_an_owner_empty() || !fits || hidden.is_meta()) {
    return false;
  }

  const DeviceMesh& mesh = contents_of(weight).mesh;
  const Layout by_class({{0, *classes}}, {});
  Layout rows =
      impl_of(hidden) != nullptr ? contents_of(hidden).layout.without_partials() : Layout();
  rows = rows.with(hidden.dim() - 1, Split(hidden.size(-1)));
  for (const Split::Axis& axis : classes->axes()) rows = rows.without(axis.mesh_dim);
  ops::ClassShard shard{
      .all_classes = weight.size(0),
      .largest_shard = 0,
      .positions_of = [&](const at::Tensor& all) { return local_positions(all, *classes, mesh); },
      .whole_lse =
          [&](at::Tensor lse) {
            for (const Split::Axis& axis : classes->axes()) {
              lse = mesh.group(axis.mesh_dim).all_gather(lse).logsumexp(0);
            }
            return lse;
          }};
  for (std::int64_t owner = 0; owner < classes->owner_count(); ++owner) {
    shard.largest_shard = std::max(shard.largest_shard, classes->size_of(owner));
  }
  const at::Tensor own_rows = piece_of(hidden, mesh, rows);
  const at::Tensor own_weight = piece_of(weight, mesh, by_class);
  const auto own_bias = bias ? std::optional(piece_of(*bias, mesh, by_class)) : std::nullopt;
  const c10::List<bool> wanted = call.argument("wanted").toBoolList();
  const auto [loss, to_hidden, to_weight, to_bias] =
      ops::loss_and_gradients(own_rows, own_weight, own_bias, piece_of(labels, mesh, rows),
                              {call.argument("scale").toDouble(),
                               call.argument("chunk_logits").toOptional<std::int64_t>(),
                               call.argument("logit_scale").toDouble(),
                               call.argument("softcap").toOptional<double>(),
                               {wanted[0], wanted[1], wanted[2]}},
                              &shard);

  // Each result is a part of a sum over whichever of the rows and the classes it lacks.
  const auto summing = [](const Layout& layout) {
    Layout::Partials partials;
    for (const auto& [dim, split] : layout.splits()) {
      for (const Split::Axis& axis : split.axes()) partials[axis.mesh_dim] = Reduction::kSum;
    }
    return partials;
  };
  const auto spread = [&](const at::Tensor& local, const Layout& layout, at::IntArrayRef shape) {
    return local.defined() ? wrap({local, mesh, layout}, Geometry::dense(shape)) : local;
  };
  Layout::Partials both = summing(rows);
  both.merge(summing(by_class));
  const Layout of_weight(by_class.splits(), summing(rows));
  call.finish({spread(loss, {{}, both}, {}),
               spread(to_hidden, {rows.splits(), summing(by_class)}, hidden.sizes()),
               spread(to_weight, of_weight, weight.sizes()),
               spread(to_bias, of_weight, weight.size(0))});
  return true;
}

}  // namespace

void add_operator_rules(Table& table) {
  const auto add = [&](const char* name, const RuleFunction& rule) {
    table.add({name}, rule);
    table.mark_contiguous({name});
  };
  add("shardwise::product", product_rule);
  add("shardwise::add_product_", notated("...mn,...mk,...kn->...mn", {.addends = {0}}));
  add("shardwise::rms_norm", notated("...*,*->...*"));
  add("shardwise::layer_norm", notated("...*,*,*->...*"));
  add("shardwise::norm_backward", notated("...*,...*,*->...*,*"));
  add("shardwise::swiglu", notated("...,...->..."));
  add("shardwise::gelu", notated("...,...->..."));
  add("shardwise::activation_backward", notated("...,...,...->...,..."));
  add("shardwise::frozen_product", frozen_product_rule);
  add("shardwise::dequantize", notated("_->**"));
  add("shardwise::linear_cross_entropy_with_gradients", notated("...*,**,*,...->,...*,**,*"));
  table.decompose({"shardwise::linear_cross_entropy_with_gradients"}, loss_over_classes);
  add("shardwise::linear_log_probs", notated("...*,**,*,...->...,...,...,...,..."));
  add("shardwise::linear_log_probs_backward", notated("...,...,...*,**,*,...->...*,**,*"));
  // Its result is not contiguous, and usually lies as its input does.
  table.add({"shardwise::rotary_embedding"}, notated("nhp*,~np*,~np*->nhp*", {.linear = {{0}}}));
}

}  // namespace shardwise::dtensor::rules
