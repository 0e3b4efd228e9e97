#include "shardwise/autograd/nodes.h"

#include <memory>
#include <utility>

#include <ATen/SequenceNumber.h>
#include <ATen/ops/zeros.h>
#include <torch/csrc/autograd/functions/utils.h>

namespace shardwise::autograd {
namespace {

class FunctionNode final : public torch::autograd::Node {
 public:
  FunctionNode(std::string name, torch::autograd::edge_list next, Backward backward,
               std::uint64_t sequence_number)
      : Node(sequence_number, std::move(next)),
        name_(std::move(name)),
        backward_(std::move(backward)) {}

  std::string name() const override { return name_; }

 protected:
  variable_list apply(variable_list&& gradients) override {
    return backward_(std::move(gradients));
  }

 private:
  std::string name_;
  Backward backward_;
};

class CallbackHook final : public torch::autograd::FunctionPreHook {
 public:
  explicit CallbackHook(std::function<void(const variable_list&)> callback)
      : callback_(std::move(callback)) {}

  variable_list operator()(const variable_list& gradients) override {
    callback_(gradients);
    return gradients;
  }

 private:
  std::function<void(const variable_list&)> callback_;
};

struct ProgressPreHook final : torch::autograd::FunctionPreHook {
  explicit ProgressPreHook(ProgressHook progress_hook) : progress_hook(std::move(progress_hook)) {}

  variable_list operator()(const variable_list& gradients) override {
    progress_hook();
    return gradients;
  }

  ProgressHook progress_hook;
};

template <class Gradient>
at::Tensor link(const char* name, const at::Tensor& input, at::Tensor output, Gradient gradient) {
  TORCH_CHECK_NOT_IMPLEMENTED(!input._fw_grad(/*level=*/0).defined(), name,
                              " has no forward-mode derivative; use reverse mode");
  if (!torch::autograd::compute_requires_grad(input)) return output;
  auto apply = [gradient = std::move(gradient)](const variable_list& gradients) {
    return variable_list{gradient(gradients[0])};
  };
  torch::autograd::set_history(
      output, make_node(name, torch::autograd::collect_next_edges(input), std::move(apply)));
  return output;
}

}  // namespace

NodePtr make_node(std::string name, torch::autograd::edge_list next, Backward backward,
                  std::optional<std::uint64_t> sequence_number) {
  return compat::make_node<FunctionNode>(
      std::move(name), std::move(next), std::move(backward),
      sequence_number ? *sequence_number : at::sequence_number::get_and_increment());
}

at::Tensor connect(const char* name, const at::Tensor& input, at::Tensor output,
                   std::function<at::Tensor(const at::Tensor&)> backward) {
  return link(name, input, std::move(output),
              [backward = std::move(backward)](const at::Tensor& gradient) {
                return gradient.defined() ? backward(gradient) : at::Tensor();
              });
}

at::Tensor connect_always(const char* name, const at::Tensor& input, at::Tensor output,
                          std::function<at::Tensor(const at::Tensor&)> backward) {
  auto or_zeros = [backward = std::move(backward), shape = output.sizes().vec(),
                   options = output.options()](const at::Tensor& gradient) {
    return backward(gradient.defined() ? gradient : at::zeros(shape, options));
  };
  return link(name, input, std::move(output), std::move(or_zeros));
}

void before(torch::autograd::Node& node, std::function<void(const variable_list&)> callback) {
  node.add_pre_hook(std::make_unique<CallbackHook>(std::move(callback)));
}

void add_progress_hook(torch::autograd::Node& node, ProgressHook progress_hook) {
  node.add_pre_hook(std::make_unique<ProgressPreHook>(std::move(progress_hook)));
}

std::vector<ProgressHook> progress_hooks_of(torch::autograd::Node& node) {
  std::vector<ProgressHook> found;
  for (const auto& hook : node.pre_hooks()) {
    if (const auto* own = dynamic_cast<ProgressPreHook*>(hook.get()))
      found.push_back(own->progress_hook);
  }
  return found;
}

// Autograd refuses writes to a view that a custom function has returned, so the tensor is made into
// one.
void forbid_tracked_writes(at::Tensor& tensor) {
  using namespace torch::autograd;
  const NodePtr history = tensor.grad_fn();
  const at::Tensor base = alias_versioned_by(tensor, tensor);
  tensor = make_variable_differentiable_view(
      alias_versioned_by(tensor, tensor), ViewInfo(base, nullptr, nullptr), std::nullopt,
      /*shared_view_info=*/true, CreationMeta::IN_CUSTOM_FUNCTION);
  impl::set_gradient_edge(tensor, {history, 0});
}

at::Tensor alias_versioned_by(const at::Tensor& tensor, const at::Tensor& owner) {
  // Inference tensors have no version.
  const at::Tensor& versioned = tensor.is_inference() || owner.is_inference() ? tensor : owner;
  return at::Tensor(tensor.unsafeGetTensorImpl()->shallow_copy_and_detach(
      versioned.unsafeGetTensorImpl()->version_counter(), /*allow_tensor_metadata_change=*/true));
}

}  // namespace shardwise::autograd
