#include "shardwise/offload/saved_tensor.h"

#include <utility>

#include <torch/csrc/autograd/function.h>

#include "shardwise/autograd/nodes.h"
#include "shardwise/dtensor/impl.h"

namespace shardwise::offload {
namespace {

const at::TensorBase& base_of(const at::Tensor& tensor) {
  return tensor.is_view() ? tensor._base() : tensor;
}

// The same view of another storage, with the same version.
at::Tensor moved_to(const at::Tensor& tensor, c10::Storage storage) {
  const c10::impl::ExcludeDispatchKeyGuard no_modes(c10::python_ks);
  at::Tensor alias = autograd::alias_versioned_by(tensor, tensor);
  if (dtensor::DTensorImpl* impl = dtensor::impl_of(alias)) {
    impl->mutable_contents().local = moved_to(impl->contents().local, std::move(storage));
  } else {
    alias.unsafeGetTensorImpl()->set_storage_keep_dtype(std::move(storage));
  }
  return alias;
}

}  // namespace

VersionCheck::VersionCheck(const at::Tensor& tensor)
    : version_(tensor.unsafeGetTensorImpl()->version_counter()),
      expected_(version_.current_version()),
      type_(tensor.toString()),
      origin_(tensor.grad_fn() ? tensor.grad_fn()->name() : ""),
      output_number_(tensor.output_nr()) {
  if (!tensor.is_nested() && !tensor.unsafeGetTensorImpl()->has_symbolic_sizes_strides()) {
    sizes_ = c10::DimVector(tensor.sizes());
  }
}

// Programs look for the first words of autograd's message, so those are the same.
void VersionCheck::verify() const {
  TORCH_CHECK(
      version_.current_version() == expected_,
      "one of the variables needed for gradient computation has been modified by an "
      "inplace operation: [",
      type_, " ", at::IntArrayRef(sizes_), "]",
      origin_.empty() ? "" : c10::str(", which is output ", output_number_, " of ", origin_, ","),
      " is at version ", version_.current_version(), "; expected version ", expected_,
      " instead. With torch.autograd.set_detect_anomaly(True), the error shows the op that "
      "needs it.");
}

// A tensor with history may be an output of the node that saves it, which would then own itself.
SavedTensor::SavedTensor(const at::Tensor& tensor)
    : check_(tensor), tensor_(tensor.is_leaf() ? tensor : tensor.tensor_data()) {}

SavedTensor::SavedTensor(const at::Tensor& tensor, Offloader::Handle handle)
    : check_(tensor),
      tensor_(moved_to(tensor, c10::Storage(c10::Storage::use_byte_size_t(), 0,
                                            c10::DataPtr(nullptr, tensor.device())))),
      handle_(std::move(handle)) {}

at::Tensor SavedTensor::unpack() const {
  check_.verify();
  return handle_ ? moved_to(tensor_, handle_->use()) : tensor_;
}

c10::Storage offloadable_storage(const at::Tensor& tensor) {
  const at::TensorBase& base = base_of(tensor);
  if (base.is_leaf() && base.requires_grad()) return {};
  const dtensor::DTensorImpl* wrapper = dtensor::impl_of(tensor);
  if (wrapper != nullptr && wrapper->contents().shadow) return {};

  const at::Tensor& local = dtensor::local_of(tensor);
  const c10::TensorImpl& impl = *local.unsafeGetTensorImpl();
  const bool is_plain = typeid(impl) == typeid(c10::TensorImpl) && !impl.is_python_dispatch() &&
                        impl.has_storage() && !impl.is_meta() && !impl._is_zerotensor();
  if (!is_plain || local.storage().allocator() == nullptr || local.storage().nbytes() == 0)
    return {};
  return local.storage();
}

bool is_computed(const at::Tensor& tensor) { return !base_of(tensor).is_leaf(); }

}  // namespace shardwise::offload
