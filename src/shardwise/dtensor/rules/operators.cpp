// The operators of ops/. Those that are composed of others, such as `linear`, need no rule.

#include "shardwise/dtensor/rules/rules.h"

namespace shardwise::dtensor::rules {
namespace {

// These are the rules of mm and addmm, so that a layer communicates as it does under F.linear.
std::optional<Rule> product_rule(const Call& call) {
  static const RuleFunction kPlain = notated("mk,kn->mn", {.linear = {{0}, {1}}});
  static const RuleFunction kBiased = notated("mk,kn,n->mn", {.addends = {2}});
  return call.operands().size() == 2 ? kPlain(call) : kBiased(call);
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
  add("shardwise::rms_norm_backward", notated("...*,...*,*->...*,*"));
  add("shardwise::swiglu", notated("...,...->..."));
  add("shardwise::swiglu_backward", notated("...,...,...->...,..."));
  add("shardwise::linear_cross_entropy_with_gradients", notated("...*,**,*,...->,...*,**,*"));
  // Its result is not contiguous, and usually lies as its input does.
  table.add({"shardwise::rotary_embedding"}, notated("nhp*,~np*,~np*->nhp*", {.linear = {{0}}}));
}

}  // namespace shardwise::dtensor::rules
