#include "shardwise/dtensor/gradient_layout.h"

#include <algorithm>
#include <memory>
#include <optional>
#include <utility>
#include <vector>

#include <torch/csrc/autograd/function.h>
#include <torch/csrc/autograd/variable.h>

#include "shardwise/dtensor/dtensor.h"
#include "shardwise/dtensor/impl.h"

namespace shardwise::dtensor {
namespace {

using torch::autograd::variable_list;

// Gives a gradient the kind of the tensor that it is for: plain, or laid out like it.
class GradientLayoutHook final : public torch::autograd::FunctionPreHook {
 public:
  explicit GradientLayoutHook(const at::Tensor& tensor) : index_(tensor.output_nr()) {
    if (const DTensorImpl* impl = impl_of(tensor)) {
      target_.emplace(impl->contents().mesh, impl->contents().layout.without_partials());
    }
  }

  std::size_t index() const { return index_; }

  variable_list operator()(const variable_list& gradients) override {
    variable_list result = gradients;
    at::Tensor& gradient = result[index_];
    if (!is_dtensor(gradient)) return result;
    gradient =
        target_ ? redistribute(gradient, target_->first, target_->second) : full_tensor(gradient);
    return result;
  }

 private:
  std::size_t index_;
  std::optional<std::pair<DeviceMesh, Layout>> target_;
};

void install_once(std::vector<std::unique_ptr<torch::autograd::FunctionPreHook>>& hooks,
                  const at::Tensor& tensor) {
  const bool is_installed = std::ranges::any_of(hooks, [&](const auto& hook) {
    const auto* ours = dynamic_cast<const GradientLayoutHook*>(hook.get());
    return ours != nullptr && std::cmp_equal(ours->index(), tensor.output_nr());
  });
  // It goes first, so that the user's hooks see the converted gradient too.
  if (!is_installed) hooks.insert(hooks.begin(), std::make_unique<GradientLayoutHook>(tensor));
}

}  // namespace

// This must work without grad mode too, as in the forward of a custom function.
void match_gradient_layout(const at::Tensor& tensor) {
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

}  // namespace shardwise::dtensor
