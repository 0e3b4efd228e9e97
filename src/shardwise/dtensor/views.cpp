#include "shardwise/dtensor/views.h"

#include <algorithm>
#include <string>

#include <ATen/InferSize.h>
#include <ATen/TensorUtils.h>

namespace shardwise::dtensor {
namespace {

bool can_reshape(const Call& call, const at::Tensor& base) {
  if (base.is_contiguous()) return true;
  const auto size = at::infer_size_dv(call.argument("size").toDimVector(), base.numel());
  return at::detail::computeStride(base.sizes(), base.strides(), size).has_value();
}

// Whether the last dimension can be read as elements of `bytes` each.
bool can_regroup(const at::Tensor& base, std::size_t bytes) {
  if (base.dim() == 0) return true;  // The op itself will refuse this, in its own words.
  const auto group = static_cast<std::int64_t>(std::max<std::size_t>(bytes / base.itemsize(), 1));
  const auto is_aligned = [&](std::int64_t count) { return count % group == 0; };
  return base.stride(-1) == 1 && is_aligned(base.storage_offset()) &&
         std::ranges::all_of(base.strides().slice(0, base.dim() - 1), is_aligned);
}

bool can_view_as_complex(const Call& /*call*/, const at::Tensor& base) {
  return can_regroup(base, 2 * base.itemsize());
}

bool can_view_as_real(const Call& /*call*/, const at::Tensor& base) { return !base.is_conj(); }

bool can_view_as_dtype(const Call& call, const at::Tensor& base) {
  const std::size_t bytes = c10::elementSize(call.argument("dtype").toScalarType());
  return !base.is_conj() && !base.is_neg() &&
         (bytes == base.itemsize() || can_regroup(base, bytes));
}

}  // namespace

bool is_view(const c10::FunctionSchema& schema) {
  return !schema.returns().empty() && schema.returns().front().alias_info() != nullptr &&
         !is_written(schema.returns().front());
}

ViewTest view_test_of(const c10::OperatorHandle& op) {
  const std::string name = name_of(op);
  if (name == "aten::view") return can_reshape;
  if (name == "aten::view.dtype") return can_view_as_dtype;
  if (name == "aten::view_as_complex") return can_view_as_complex;
  if (name == "aten::view_as_real") return can_view_as_real;
  return nullptr;
}

std::vector<Geometry> view_geometries(const Call& call) {
  const c10::impl::ExcludeDispatchKeyGuard unseen_by_modes(c10::python_ks);
  const at::Tensor& self = call.self();
  at::Tensor base =
      at::empty_strided(self.sizes(), self.strides(), self.options().device(at::kMeta));
  base._set_conj(self.is_conj());
  base._set_neg(self.is_neg());
  const ViewTest can_view = view_test_of(call.op());
  if (can_view != nullptr && !can_view(call, base)) base = at::empty(base.sizes(), base.options());

  torch::jit::Stack stack(call.arguments().begin(), call.arguments().end());
  stack[0] = base;
  call.op().callBoxed(stack);
  if (stack[0].isTensor()) return {Geometry::of(stack[0].toTensor())};
  std::vector<Geometry> geometries;
  std::ranges::transform(stack[0].toTensorVector(), std::back_inserter(geometries), Geometry::of);
  return geometries;
}

}  // namespace shardwise::dtensor
