#include "shardwise/dtensor/operands.h"

#include <algorithm>
#include <array>
#include <cstdlib>
#include <memory>
#include <string_view>

#include <c10/util/hash.h>
#include <torch/csrc/autograd/function.h>
#include <torch/csrc/autograd/variable.h>

#include "shardwise/dtensor/dtensor.h"
#include "shardwise/dtensor/redistribute.h"
#include "shardwise/shm/errors.h"

namespace shardwise::dtensor {
namespace {

using torch::autograd::variable_list;

// Gives a gradient the kind of the tensor that it is for: plain, or on that tensor's mesh.
class HomecomingHook final : public torch::autograd::FunctionPreHook {
 public:
  explicit HomecomingHook(const at::Tensor& tensor) : index_(tensor.output_nr()) {
    if (const DTensorImpl* impl = impl_of(tensor)) {
      home_.emplace(impl->contents().mesh, impl->contents().layout.without_partials());
    }
  }

  std::size_t index() const { return index_; }

  variable_list operator()(const variable_list& gradients) override {
    variable_list result = gradients;
    at::Tensor& gradient = result[index_];
    if (!is_dtensor(gradient)) return result;
    if (!home_) {
      gradient = full_tensor(gradient);
    } else if (device_mesh_of(gradient) != home_->first) {
      gradient = redistribute(gradient, home_->first, home_->second);
    }
    return result;
  }

 private:
  std::size_t index_;
  std::optional<std::pair<DeviceMesh, Layout>> home_;
};

void install_once(std::vector<std::unique_ptr<torch::autograd::FunctionPreHook>>& hooks,
                  const at::Tensor& tensor) {
  const bool is_installed = std::ranges::any_of(hooks, [&](const auto& hook) {
    const auto* ours = dynamic_cast<const HomecomingHook*>(hook.get());
    return ours != nullptr && std::cmp_equal(ours->index(), tensor.output_nr());
  });
  // First, so that the user's hooks see that kind too.
  if (!is_installed) hooks.insert(hooks.begin(), std::make_unique<HomecomingHook>(tensor));
}

// Also without grad mode, as in the forward of a custom function.
void bring_gradient_home(const at::Tensor& tensor) {
  namespace impl = torch::autograd::impl;
  if (!tensor.requires_grad() || tensor.is_inference()) return;
  if (torch::autograd::Node* history = impl::grad_fn_unsafe(tensor)) {
    install_once(at::GradMode::is_enabled() ? tensor.grad_fn()->tensor_pre_hooks()
                                            : history->tensor_pre_hooks(),
                 tensor);
  } else if (impl::get_autograd_meta(tensor)->requires_grad_) {
    install_once(impl::hooks(tensor), tensor);
    // A leaf's first register_hook() drops its other hooks.
    if (const auto accumulator = impl::try_get_grad_accumulator(tensor))
      install_once(accumulator->pre_hooks(), tensor);
  }
}

bool is_checking() {
  const char* setting = std::getenv("SHARDWISE_CHECK");
  return setting != nullptr && *setting != '\0' && std::string_view(setting) != "0";
}

std::int64_t fingerprint(const at::Tensor& tensor) {
  const at::Tensor dense = tensor.detach().cpu().resolve_conj().resolve_neg().contiguous();
  const std::string_view bytes(static_cast<const char*>(dense.const_data_ptr()), dense.nbytes());
  return static_cast<std::int64_t>(
      c10::get_hash(std::hash<std::string_view>()(bytes), tensor.sizes().vec()));
}

bool applies_weights(const Call& call) {
  static constexpr auto kLayerOps = std::to_array<std::string_view>(
      {"aten::mm", "aten::addmm", "aten::bmm", "aten::baddbmm", "aten::mv", "aten::addmv",
       "aten::embedding", "aten::convolution", "aten::native_layer_norm", "aten::native_group_norm",
       "aten::native_batch_norm"});
  return std::ranges::count(kLayerOps, call.schema().name()) > 0;
}

void check_not_an_activation(const Call& call, const at::Tensor& plain) {
  const bool has_history = at::GradMode::is_enabled() && !plain.is_leaf();
  // Adding a penalty on the weights to a loss is right: neither gradient depends on the other term.
  const std::string& op = call.schema().name();
  const bool adds_penalty = plain.dim() == 0 && (op == "aten::add" || op == "aten::add_" ||
                                                 op == "aten::sub" || op == "aten::sub_");
  if (adds_penalty || !(has_history || applies_weights(call))) return;
  raise({name_of(call.op()) +
         " applies a parameter that fully_shard has sharded to a plain tensor, outside the "
         "forward of the parameter's unit. Each rank has its own samples, so the result would be "
         "wrong. Use the parameter inside that forward, or in a method that you pass to "
         "register_fsdp_forward_method."});
}

}  // namespace

const DeviceMesh& first_mesh(const Call& call) {
  return std::ranges::find_if(call.operands(), &Operand::contents)->contents->mesh;
}

bool move_to_one_mesh(Call& call) {
  const DeviceMesh& first = first_mesh(call);
  std::optional<DeviceMesh> common;
  for (const Operand& operand : call.operands()) {
    if (operand.contents == nullptr || operand.contents->mesh == first) continue;
    common = common.value_or(first).joined_with(operand.contents->mesh);
    if (!common) return false;
  }
  if (!common) return false;

  for (const Operand& operand : call.operands()) {
    if (operand.contents == nullptr || operand.contents->mesh == *common) continue;
    Contents moved = *operand.contents;
    TORCH_CHECK_VALUE(!moved.is_data_parallel, name_of(call.op()),
                      " got a parameter that fully_shard has sharded on ", to_string(moved.mesh),
                      " beside a DTensor on another mesh");
    moved.layout = moved.layout.on(moved.mesh.dims_in(*common).value());
    moved.mesh = *common;
    bring_gradient_home(operand.tensor);
    call.replace(operand,
                 wrap_view(std::move(moved), Geometry::of(operand.tensor), operand.tensor));
  }
  return true;
}

void check_replicas(const at::Tensor& local, const DeviceMesh& mesh, const Layout& layout,
                    const std::function<std::string()>& role) {
  if (!is_checking() || local.is_meta()) return;
  const at::AutoDispatchBelowADInplaceOrView untracked;
  const comm::ScopedLabel label("SHARDWISE_CHECK");
  const at::Tensor all = gather_over(mesh, at::tensor(fingerprint(local))).view(mesh.shape());
  at::Tensor firsts = all;
  const Placements placements = layout.placements(mesh.ndim());
  for (int dim = 0; dim < mesh.ndim(); ++dim) {
    if (std::holds_alternative<Replicate>(placements[dim])) firsts = firsts.narrow(dim, 0, 1);
  }
  std::vector<int> differing;
  for (const at::Tensor& index : all.ne(firsts).flatten().nonzero().unbind()) {
    differing.push_back(mesh.ranks()[index.item<std::int64_t>()]);
  }
  if (differing.empty()) return;
  raise({role() + ", of shape " + to_string(local.sizes().vec()) +
         ", counts as replicated, but on " + describe_ranks(differing) +
         " it differs from the first replica; give all ranks the same "
         "values, or describe them with DTensor.from_local"});
}

void admit_plain_operands(const Call& call) {
  const bool is_data_parallel = std::ranges::any_of(call.operands(), [](const Operand& operand) {
    return operand.contents != nullptr && operand.contents->is_data_parallel;
  });
  for (const Operand& operand : call.operands()) {
    if (operand.contents != nullptr) continue;
    const at::Tensor& plain = operand.tensor;
    // Not a TypeError, which Python's operators would replace by their own.
    TORCH_CHECK_VALUE(!plain.unsafeGetTensorImpl()->is_python_dispatch(), name_of(call.op()),
                      " got a shardwise DTensor together with PyTorch's DTensor or another tensor "
                      "subclass; make one of them a plain tensor with full_tensor()");
    if (is_data_parallel) check_not_an_activation(call, plain);
    if (!operand.is_written) {
      check_replicas(plain, first_mesh(call), operand.layout(), [&] {
        return c10::str("the plain tensor `", call.schema().arguments()[operand.argument].name(),
                        "` of ", name_of(call.op()));
      });
    }
    bring_gradient_home(plain);
  }
}

}  // namespace shardwise::dtensor
