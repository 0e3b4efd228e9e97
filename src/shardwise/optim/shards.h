#pragma once

#include <ATen/core/Tensor.h>

#include "shardwise/dtensor/impl.h"
#include "shardwise/dtensor/mirror.h"
#include "shardwise/dtensor/redistribute.h"

namespace shardwise::optim {

inline Layout layout_of(const at::Tensor& tensor) {
  const dtensor::DTensorImpl* impl = dtensor::impl_of(tensor);
  return impl != nullptr ? impl->contents().layout : Layout();
}

// This rank's piece of `tensor` under `layout` on `model`'s mesh: an alias, if it lies that way.
inline at::Tensor shard_of(const at::Tensor& tensor, const Layout& layout,
                           const at::Tensor& model) {
  const dtensor::DTensorImpl* impl = dtensor::impl_of(tensor);
  TORCH_CHECK_TYPE(impl != nullptr || !tensor.unsafeGetTensorImpl()->is_python_dispatch(),
                   "expected a plain tensor or a shardwise DTensor, got PyTorch's DTensor or "
                   "another subclass; use torch's own optimizers and clipping for it");
  if (impl == nullptr) {
    if (layout.is_replicated()) return tensor;
    return dtensor::redistribute_local(tensor, dtensor::contents_of(model).mesh, Layout(), layout);
  }
  const dtensor::Contents& contents = impl->contents();
  if (contents.mirror) contents.mirror->refresh();
  return dtensor::redistribute_local(contents.local, contents.mesh, contents.layout, layout);
}

// Autograd's count of in-place changes does not see writes to the shard.
inline void note_write(const at::Tensor& tensor) {
  if (!tensor.is_inference()) tensor.unsafeGetTensorImpl()->bump_version();
}

}  // namespace shardwise::optim
