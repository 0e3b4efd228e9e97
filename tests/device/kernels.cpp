// The few ops that a device must have itself. All others run on copies on the CPU.

#include <ATen/EmptyTensor.h>
#include <ATen/native/CPUFallback.h>
#include <ATen/ops/_reshape_alias_native.h>
#include <ATen/ops/as_strided_native.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/unfold_native.h>
#include <ATen/ops/view_native.h>
#include <torch/library.h>

#include "runtime.h"

namespace simulated {
namespace {

constexpr c10::DispatchKeySet kKeys(c10::DispatchKey::PrivateUse1);

at::Tensor empty(at::IntArrayRef size, std::optional<at::ScalarType> dtype,
                 std::optional<at::Layout>, std::optional<at::Device>, std::optional<bool>,
                 std::optional<at::MemoryFormat> format) {
  return at::detail::empty_generic(size, c10::GetAllocator(kType), kKeys,
                                   c10::dtype_or_default(dtype), format);
}

at::Tensor empty_strided(at::IntArrayRef size, at::IntArrayRef stride,
                         std::optional<at::ScalarType> dtype, std::optional<at::Layout>,
                         std::optional<at::Device>, std::optional<bool>) {
  return at::detail::empty_strided_generic(size, stride, c10::GetAllocator(kType), kKeys,
                                           c10::dtype_or_default(dtype));
}

at::Tensor copy_from(const at::Tensor& source, const at::Tensor& destination, bool non_blocking) {
  const auto can_wait = [&](const at::Tensor& tensor) {
    return !tensor.is_cpu() || (non_blocking && is_pinned(tensor.storage().data()));
  };
  const c10::Stream stream = current_stream();
  enqueue(stream,
          [to = host_view(destination).tensor_data(), from = host_view(source).tensor_data()] {
            const c10::InferenceMode untracked;
            to.copy_(from);
          });
  if (!can_wait(source) || !can_wait(destination)) stream.synchronize();
  return destination;
}

at::Tensor copy_from_and_resize(const at::Tensor& source, const at::Tensor& destination) {
  if (destination.sizes() != source.sizes()) {
    c10::TensorImpl& impl = *destination.unsafeGetTensorImpl();
    impl.set_storage_keep_dtype(at::empty(source.sizes(), destination.options()).storage());
    impl.set_storage_offset(0);
    impl.set_sizes_contiguous(source.sizes());
  }
  return copy_from(source, destination, /*non_blocking=*/false);
}

void on_cpu(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  TORCH_CHECK(current_stream() == stream_of(StreamId::kCompute), "a side stream can only copy");
  for (const c10::IValue& argument : torch::jit::last(*stack, op.schema().arguments().size())) {
    if (!argument.isTensor() || !argument.toTensor().defined()) continue;
    const at::Tensor& tensor = argument.toTensor();
    TORCH_CHECK(!tensor.is_cpu() || tensor.dim() == 0 || !tensor.is_floating_point(),
                op.operator_name(), " expected all tensors to be on the same device");
  }
  at::native::cpu_fallback(op, stack, /*error_on_views=*/true);
}

}  // namespace

TORCH_LIBRARY_IMPL(aten, PrivateUse1, library) {
  library.impl("empty.memory_format", empty);
  library.impl("empty_strided", empty_strided);
  library.impl("_copy_from", copy_from);
  library.impl("_copy_from_and_resize", copy_from_and_resize);
  library.impl("as_strided", at::native::as_strided_tensorimpl);
  library.impl("view", at::native::view);
  library.impl("unfold", at::native::unfold);
  library.impl("_reshape_alias", at::native::_reshape_alias);
}

TORCH_LIBRARY_IMPL(_, PrivateUse1, library) {
  library.fallback(torch::CppFunction::makeFromBoxedFunction<on_cpu>());
}

}  // namespace simulated
