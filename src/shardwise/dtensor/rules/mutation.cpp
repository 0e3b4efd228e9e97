// Ops that may change a tensor's shape in place. Each runs its functional twin, and then makes the
// wrapper that the caller holds show the result.

#include <algorithm>
#include <utility>

#include <torch/csrc/autograd/variable.h>

#include "shardwise/dtensor/rules/rules.h"

namespace shardwise::dtensor::rules {
namespace {

void become(const at::Tensor& tensor, const at::Tensor& other) {
  tensor.unsafeGetTensorImpl()->shallow_copy_from(other.getIntrusivePtr());
}

// Autograd differentiates a view of a DTensor by replaying the ops that made it from its base. So a
// view that changes its shape in place must take over the ops of `changed`.
void replay_as(const at::Tensor& view, const at::Tensor& changed) {
  using torch::autograd::ViewInfo;
  const auto* own = torch::autograd::impl::get_view_autograd_meta(view);
  if (own == nullptr || !own->has_bw_view()) return;
  const ViewInfo& ops = torch::autograd::impl::get_view_autograd_meta(changed)->get_backward_view();
  const_cast<ViewInfo&>(own->get_backward_view()) =
      ViewInfo(ops.base_, ops.view_fn().clone_and_set(), ops.rev_view_fn());
}

bool view_in_place(Call& call) {
  const at::Tensor& self = call.self();
  DTensorImpl* impl = impl_of(self);
  const bool had_views = impl->may_have_views();
  // Autograd would replay the ops of those views on the new shape.
  TORCH_CHECK(!had_views || self.is_view() || !self.requires_grad(), name_of(call.op()),
              " cannot change the shape of a DTensor that requires a gradient while views of it "
              "are alive; use the op that returns a new view, as in x = x.t()");
  c10::OperatorName twin = call.op().operator_name();
  twin.name.pop_back();
  if (twin.name == "aten::transpose") twin.overload_name = "int";
  const auto keys = c10::impl::tls_local_dispatch_key_set();
  const c10::impl::ForceDispatchKeyGuard tracking_views(
      keys.included_, keys.excluded_.remove(c10::DispatchKey::ADInplaceOrView));
  c10::Dispatcher::singleton()
      .findSchemaOrThrow(twin.name.c_str(), twin.overload_name.c_str())
      .callBoxed(call.stack());
  replay_as(self, call.stack().back().toTensor());
  become(self, call.stack().back().toTensor());
  impl->set_viewed(had_views);
  call.stack().back() = self;
  return true;
}

bool set(Call& call) {
  const auto operands = call.operands();
  TORCH_CHECK_TYPE(call.arguments().size() == 2 && operands.size() == 2 &&
                       operands[0].contents != nullptr && operands[1].contents != nullptr,
                   "set_() works only from one DTensor to another, since a DTensor has no storage; "
                   "use copy_() or DTensor.from_local()");
  become(call.self(), operands[1].tensor);
  call.finish({call.self()});
  return true;
}

void store(const at::Tensor& out, const at::Tensor& result) {
  TORCH_CHECK(c10::canCast(result.scalar_type(), out.scalar_type()), "result type ",
              result.scalar_type(), " can't be cast to the desired output type ",
              out.scalar_type());
  if (out.sizes() != result.sizes()) {
    if (impl_of(out) == nullptr) {
      out.resize_(result.sizes());
    } else if (out.is_view() && out.is_contiguous() && out.numel() == result.numel()) {
      become(out, out.view(result.sizes()));
    } else {
      become(out, result.to(out.scalar_type()));
      return;
    }
  }
  out.copy_(result);
}

std::optional<c10::OperatorHandle> functional_twin(const c10::FunctionSchema& schema) {
  const auto& arguments = schema.arguments();
  const std::span inputs(arguments.begin(),
                         std::ranges::find_if(arguments, &c10::Argument::is_out));
  const auto is_same = [](const c10::Argument& a, const c10::Argument& b) {
    return a.name() == b.name() && *a.type() == *b.type() && is_written(a) == is_written(b);
  };
  auto& dispatcher = c10::Dispatcher::singleton();
  for (const c10::OperatorName& name : dispatcher.getAllOpNames()) {
    if (name.name != schema.name()) continue;
    auto twin = dispatcher.findSchema(name);
    // Some overloads are defined for TorchScript only, and have no kernel here.
    if (twin && std::ranges::equal(twin->schema().arguments(), inputs, is_same) &&
        twin->schema().returns().size() == arguments.size() - inputs.size() &&
        twin->hasComputedKernelForDispatchKey(c10::DispatchKey::CPU)) {
      return twin;
    }
  }
  return std::nullopt;
}

}  // namespace

void add_mutation_rules(Table& table) {
  table.decompose({"t_", "transpose_", "squeeze_", "unsqueeze_", "as_strided_"}, view_in_place);
  table.decompose({"set_"}, set);
}

std::optional<OpStrategy> treat_as_out_variant(const c10::OperatorHandle& op) {
  // For these the dtype of `out` is the dtype to compute in, which the twin would not know.
  const bool takes_dtype_from_out = op.schema().argumentIndexWithName("dtype").has_value();
  const auto twin = functional_twin(op.schema());
  const std::size_t count = op.schema().returns().size();
  if (!twin || count != twin->schema().returns().size()) return std::nullopt;

  return OpStrategy{.decomposition = [=](Call& call) {
    const auto outs = call.operands().last(count);
    if (takes_dtype_from_out && outs[0].tensor.dtype() != call.self().dtype()) return false;
    torch::jit::drop(call.stack(), count);
    twin->callBoxed(call.stack());
    const auto results = std::span(call.stack()).last(count);
    for (std::size_t i = 0; i < count; ++i) {
      store(outs[i].tensor, results[i].toTensor());
      results[i] = outs[i].tensor;
    }
    return true;
  }};
}

}  // namespace shardwise::dtensor::rules
