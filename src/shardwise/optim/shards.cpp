#include "shardwise/optim/shards.h"

#include <ATen/Functions.h>

#include "shardwise/dtensor/impl.h"
#include "shardwise/dtensor/redistribute.h"
#include "shardwise/dtensor/shadow_copy.h"

namespace shardwise::optim {
namespace {

using dtensor::contents_of;
using dtensor::impl_of;

bool needs_master(const at::Tensor& parameter) {
  return parameter.is_floating_point() && parameter.itemsize() < sizeof(float);
}

at::ScalarType state_dtype(const at::Tensor& parameter) {
  return needs_master(parameter) ? at::kFloat : parameter.scalar_type();
}

// Whether writing to `shard_of(tensor, like)` changes `tensor`, and no less than it should.
bool lies_as(const at::Tensor& tensor, const at::Tensor& like) {
  if (impl_of(tensor) == nullptr) return shard_layout(like).is_replicated();
  const dtensor::Contents& contents = contents_of(tensor);
  return !contents.shadow && contents.layout == shard_layout(like) &&
         (contents.layout.is_replicated() || contents.mesh == contents_of(like).mesh);
}

}  // namespace

Layout shard_layout(const at::Tensor& tensor) {
  return impl_of(tensor) != nullptr ? contents_of(tensor).layout.without_partials() : Layout();
}

at::Tensor shard_of(const at::Tensor& tensor, const at::Tensor& like) {
  const Layout layout = shard_layout(like);
  if (impl_of(tensor) == nullptr) {
    TORCH_CHECK_TYPE(!tensor.unsafeGetTensorImpl()->is_python_dispatch(),
                     "expected a plain tensor or a DTensor, got another tensor subclass; use "
                     "torch's own optimizers and clipping for it");
    if (layout.is_replicated()) return tensor;
    return dtensor::redistribute_local(tensor, contents_of(like).mesh, Layout(), layout);
  }
  const dtensor::Contents& from = contents_of(tensor);
  if (from.shadow) from.shadow->refresh();
  const DeviceMesh& mesh = layout.is_replicated() ? from.mesh : contents_of(like).mesh;
  return dtensor::redistribute_local(from.local, from.mesh, from.layout, mesh, layout);
}

at::Tensor wrap_shard(const at::Tensor& shard, const DeviceMesh& mesh, const Layout& layout,
                      const Shape& shape) {
  const Shape expected = layout.local_shape(shape, mesh.coordinate());
  TORCH_CHECK_VALUE(shard.sizes().equals(expected), "this rank's shard of a tensor of shape ",
                    to_string(shape), " should have shape ", to_string(expected), ", but has ",
                    to_string(shard.sizes().vec()), "; give from_local the global shape");
  return dtensor::wrap({shard.tensor_data(), mesh, layout}, dtensor::Geometry::dense(shape));
}

WritableShard::WritableShard(const at::Tensor& tensor, const at::Tensor& like,
                             at::MemoryFormat format)
    : tensor_(tensor),
      like_(like),
      values_(shard_of(tensor, like)),
      is_copy_(!lies_as(tensor, like) ||
               (format != at::MemoryFormat::Preserve && !values_.is_contiguous(format))) {
  if (is_copy_) values_ = values_.clone(format);
}

void WritableShard::commit() const {
  // Autograd's count of in-place changes does not see writes to the shard.
  if (!tensor_.is_inference()) tensor_.unsafeGetTensorImpl()->bump_version();
  if (!is_copy_) return;
  const Layout layout = shard_layout(like_);
  tensor_.copy_(layout.is_replicated()
                    ? values_
                    : wrap_shard(values_, contents_of(like_).mesh, layout, tensor_.sizes().vec()));
}

Weight::Weight(const at::Tensor& parameter, const at::Tensor& master, at::MemoryFormat format)
    : parameter_(parameter, parameter, master.defined() ? at::MemoryFormat::Preserve : format) {
  if (!master.defined()) return;
  at::Tensor exact = master_.emplace(master, parameter, format).values();
  const at::Tensor& rounded = parameter_.values();
  at::where_out(exact, exact.to(rounded.scalar_type()).eq(rounded), exact, rounded.to(at::kFloat));
}

void Weight::commit() const {
  if (master_) {
    parameter_.values().copy_(master_->values());
    master_->commit();
  }
  parameter_.commit();
}

at::Tensor zero_state(const at::Tensor& parameter) {
  return at::zeros_like(parameter, at::TensorOptions(state_dtype(parameter)));
}

void complete_master(at::Tensor& master, const at::Tensor& parameter) {
  if (!needs_master(parameter)) {
    master = at::Tensor();
  } else if (!master.defined()) {
    master = parameter.detach().to(at::kFloat);
  }
}

void check_inputs(const char* optimizer, const at::Tensor& parameter, const at::Tensor& gradient,
                  std::initializer_list<at::Tensor> states, const at::Tensor& master) {
  TORCH_CHECK_VALUE(gradient.layout() == at::kStrided, optimizer,
                    " takes no sparse gradients; use torch.optim.SparseAdam for them");
  TORCH_CHECK_VALUE(gradient.sizes() == parameter.sizes(), "a parameter of shape ",
                    parameter.sizes(), " has a gradient of shape ", gradient.sizes());
  TORCH_CHECK_TYPE(
      impl_of(parameter) != nullptr || !parameter.unsafeGetTensorImpl()->is_python_dispatch(),
      optimizer, " takes plain tensors and DTensors, got another tensor subclass");
  const auto check = [&](const at::Tensor& state) {
    TORCH_CHECK_VALUE(state.defined(), optimizer, "'s state is incomplete; call its complete()");
    TORCH_CHECK_VALUE(
        state.sizes() == parameter.sizes() && state.dtype() == state_dtype(parameter) &&
            state.device() == parameter.device(),
        optimizer, "'s state is ", state.dtype(), " ", state.sizes(), " on ", state.device(),
        ", but its parameter is ", parameter.dtype(), " ", parameter.sizes(), " on ",
        parameter.device(), "; create the optimizer after converting the model");
  };
  for (const at::Tensor& state : states) check(state);
  if (needs_master(parameter) || master.defined()) check(master);
}

}  // namespace shardwise::optim
