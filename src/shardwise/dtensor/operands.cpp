#include "shardwise/dtensor/operands.h"

#include <algorithm>
#include <array>
#include <atomic>
#include <optional>
#include <string_view>

#include "shardwise/dtensor/gradient_layout.h"
#include "shardwise/dtensor/replicas.h"
#include "shardwise/shm/errors.h"

namespace shardwise::dtensor {
namespace {

std::atomic<at::Tensor (*)(const at::Tensor&)> materializer{nullptr};

bool applies_weights(const Call& call) {
  static constexpr auto kLayerOps = std::to_array<std::string_view>(
      {"aten::mm", "aten::addmm", "aten::bmm", "aten::baddbmm", "aten::mv", "aten::addmv",
       "aten::embedding", "aten::convolution", "aten::native_layer_norm", "aten::native_group_norm",
       "aten::native_batch_norm", "shardwise::product", "shardwise::rms_norm",
       "shardwise::layer_norm", "shardwise::frozen_product", "shardwise::linear_log_probs",
       "shardwise::linear_cross_entropy_with_gradients"});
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
    match_gradient_layout(operand.tensor);
    call.replace(operand,
                 wrap_view(std::move(moved), Geometry::of(operand.tensor), operand.tensor));
  }
  return true;
}

void set_materializer(at::Tensor (*hook)(const at::Tensor&)) { materializer = hook; }

bool materialize_operands(Call& call) {
  bool has_replaced = false;
  for (const Operand& operand : call.operands()) {
    if (operand.contents != nullptr || !operand.tensor.unsafeGetTensorImpl()->is_python_dispatch())
      continue;
    auto* hook = materializer.load();
    if (at::Tensor value = hook != nullptr ? hook(operand.tensor) : at::Tensor(); value.defined()) {
      call.replace(operand, std::move(value));
      has_replaced = true;
    }
  }
  return has_replaced;
}

void admit_plain_operands(const Call& call) {
  const bool is_data_parallel = std::ranges::any_of(call.operands(), [](const Operand& operand) {
    return operand.contents != nullptr && operand.contents->is_data_parallel;
  });
  for (const Operand& operand : call.operands()) {
    if (operand.contents != nullptr) continue;
    const at::Tensor& plain = operand.tensor;
    // This is no TypeError, since Python's operators would replace that by their own.
    TORCH_CHECK_VALUE(is_plain(plain), name_of(call.op()),
                      " got a shardwise DTensor together with PyTorch's DTensor or another tensor "
                      "subclass; make one of them a plain tensor with full_tensor()");
    if (is_data_parallel) check_not_an_activation(call, plain);
    if (!operand.is_written) {
      check_replicas(plain, first_mesh(call), operand.layout(), [&] {
        return c10::str("the plain tensor `", call.schema().arguments()[operand.argument].name(),
                        "` of ", name_of(call.op()));
      });
    }
    match_gradient_layout(plain);
  }
}

}  // namespace shardwise::dtensor
