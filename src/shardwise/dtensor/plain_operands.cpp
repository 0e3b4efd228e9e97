#include "shardwise/dtensor/plain_operands.h"

#include <algorithm>
#include <array>
#include <memory>
#include <string_view>

#include <torch/csrc/autograd/function.h>
#include <torch/csrc/autograd/variable.h>

#include "shardwise/dtensor/dtensor.h"
#include "shardwise/shm/errors.h"

namespace shardwise::dtensor {
namespace {

using torch::autograd::variable_list;

class PlainGradientHook final : public torch::autograd::FunctionPreHook {
 public:
  explicit PlainGradientHook(std::size_t index) : index_(index) {}

  std::size_t index() const { return index_; }

  variable_list operator()(const variable_list& gradients) override {
    variable_list result = gradients;
    if (is_dtensor(result[index_])) result[index_] = full_tensor(result[index_]);
    return result;
  }

 private:
  std::size_t index_;
};

void keep_gradient_plain(const at::Tensor& tensor) {
  auto& hooks = tensor.is_leaf() ? torch::autograd::impl::hooks(tensor)
                                 : tensor.grad_fn()->tensor_pre_hooks();
  const auto index = static_cast<std::size_t>(tensor.output_nr());
  const bool is_installed = std::ranges::any_of(hooks, [&](const auto& hook) {
    const auto* ours = dynamic_cast<const PlainGradientHook*>(hook.get());
    return ours != nullptr && ours->index() == index;
  });
  // First, so that the user's hooks see a plain tensor too.
  if (!is_installed) hooks.insert(hooks.begin(), std::make_unique<PlainGradientHook>(index));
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
    if (at::GradMode::is_enabled() && plain.requires_grad()) keep_gradient_plain(plain);
  }
}

}  // namespace shardwise::dtensor
