#include "shardwise/dtensor/impl.h"

#include <atomic>
#include <utility>

#include "shardwise/dtensor/dispatch.h"
#include "shardwise/dtensor/redistribute.h"

namespace shardwise::dtensor {
namespace {

std::atomic<void (*)(const at::Tensor&)> creation_hook{nullptr};

at::Tensor announce(c10::intrusive_ptr<c10::TensorImpl> impl) {
  at::Tensor tensor(std::move(impl));
  if (auto* hook = creation_hook.load(std::memory_order_relaxed)) hook(tensor);
  return tensor;
}

// Each wrapper has a local tensor of its own, so that resizing one leaves its aliases alone.
Contents aliased(Contents contents) {
  contents.local = contents.local.tensor_data();
  return contents;
}

}  // namespace

DTensorImpl::DTensorImpl(Contents contents, const Geometry& geometry)
    : TensorImpl(c10::DispatchKeySet(c10::computeDispatchKey(
                     contents.local.scalar_type(), at::kStrided, contents.local.device())),
                 contents.local.dtype(), contents.local.device()),
      contents_(std::move(contents)) {
  // The Python key is what makes ATen treat a tensor as a subclass, with or without Python.
  set_python_dispatch(true);
  set_storage_access_should_throw();
  set_sizes_and_strides(geometry.sizes, geometry.strides, geometry.offset);
  if (geometry.is_conj) _set_conj(true);
  if (geometry.is_neg) _set_neg(true);
}

c10::intrusive_ptr<c10::TensorImpl> DTensorImpl::shallow_copy_and_detach(
    const c10::VariableVersion& version, bool allow_metadata_change) const {
  auto copy = c10::make_intrusive<DTensorImpl>(aliased(contents_), Geometry{});
  copy_tensor_metadata(this, copy.get(), version, allow_metadata_change);
  copy->refresh_numel();
  copy->refresh_contiguous();
  return announce(std::move(copy)).getIntrusivePtr();
}

c10::intrusive_ptr<c10::TensorImpl> DTensorImpl::shallow_copy_and_detach(
    c10::VariableVersion&& version, bool allow_metadata_change) const {
  const c10::VariableVersion taken = std::move(version);
  return shallow_copy_and_detach(taken, allow_metadata_change);
}

void DTensorImpl::shallow_copy_from(const c10::intrusive_ptr<TensorImpl>& other) {
  at::Tensor source(other);
  if (impl_of(source) == nullptr) {
    const at::AutoDispatchBelowADInplaceOrView untracked;
    source = source.sizes() == sizes() ? shard_whole(source, contents_.mesh, contents_.layout)
                                       : wrap_replicated(source, contents_.mesh);
  }
  copy_tensor_metadata(source.unsafeGetTensorImpl(), this, version_counter(),
                       allow_tensor_metadata_change());
  refresh_numel();
  refresh_contiguous();
  const bool is_data_parallel = contents_.is_data_parallel;
  contents_ = aliased(contents_of(source));
  contents_.is_data_parallel = is_data_parallel;
}

void DTensorImpl::release_resources() {
  TensorImpl::release_resources();
  contents_.local.reset();
  contents_.shadow.reset();
}

// ATen ends its complaint about reading the wrapper's storage with this.
const char* DTensorImpl::tensorimpl_type_name() const {
  return "a DTensor; call to_local() for this rank's shard or full_tensor() for all of it";
}

const Contents& contents_of(const at::Tensor& tensor) {
  const DTensorImpl* impl = impl_of(tensor);
  TORCH_CHECK_TYPE(impl != nullptr, "expected a shardwise DTensor, got another kind of tensor");
  return impl->contents();
}

at::Tensor wrap(Contents contents, const Geometry& geometry) {
  intercept_builtin_ops();
  return announce(c10::make_intrusive<DTensorImpl>(std::move(contents), geometry));
}

at::Tensor wrap_view(Contents contents, const Geometry& geometry, const at::Tensor& base) {
  std::optional<c10::InferenceMode> mode;
  if (base.is_inference() != c10::InferenceMode::is_enabled()) mode.emplace(base.is_inference());
  return wrap(std::move(contents), geometry);
}

void note_view_of(const at::Tensor& base) {
  if (DTensorImpl* impl = impl_of(base)) impl->set_viewed(true);
}

at::Tensor wrap_replicated(const at::Tensor& tensor, const DeviceMesh& mesh) {
  return wrap({tensor.variable_data(), mesh, Layout()}, Geometry::of(tensor));
}

at::Tensor unshared(const at::Tensor& tensor, const at::Tensor& origin) {
  return local_of(tensor).is_alias_of(local_of(origin)) ? tensor.clone() : tensor;
}

void set_creation_hook(void (*hook)(const at::Tensor&)) { creation_hook = hook; }

}  // namespace shardwise::dtensor
