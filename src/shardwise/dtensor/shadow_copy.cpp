#include "shardwise/dtensor/shadow_copy.h"

#include <ATen/EmptyTensor.h>

#include "shardwise/dtensor/redistribute.h"

namespace shardwise::dtensor {
namespace {

at::Tensor differs(const at::Tensor& a, const at::Tensor& b) {
  return a.ne(b) & ~(a.isnan() & b.isnan());
}

// Where elements of `destination` share an address, `values` has a copy of each, and a write has
// reached only some of the copies. The others must not overwrite it.
void copy_changes(const at::Tensor& destination, const at::Tensor& values) {
  const at::Tensor is_changed = differs(values, destination);
  const auto span = static_cast<std::int64_t>(
      at::detail::computeStorageNbytes(destination.sizes(), destination.strides(), /*itemsize=*/1));
  const at::Tensor addresses = at::arange(span, destination.options().dtype(at::kLong))
                                   .as_strided(destination.sizes(), destination.strides());
  destination.as_strided({span}, {1})
      .index_put_({addresses.masked_select(is_changed)}, values.masked_select(is_changed));
  TORCH_CHECK(!(differs(values, destination) & is_changed).any().item<bool>(),
              "an op wrote different values to elements of a DTensor that share memory, as after "
              "expand() or unfold(); call clone() first");
}

}  // namespace

std::shared_ptr<const ShadowCopy> ShadowCopy::of(const at::Tensor& base, const Layout& layout,
                                                 at::IntArrayRef order) {
  const Contents& contents = contents_of(base);
  const Geometry geometry =
      Geometry::dense(layout.local_shape(base.sizes().vec(), contents.mesh.coordinate()), order);
  return std::make_shared<const ShadowCopy>(ShadowCopy{
      at::empty_strided(geometry.sizes, geometry.strides, base.options()), layout, contents});
}

void ShadowCopy::refresh() const {
  if (base.shadow) base.shadow->refresh();
  copy_base();
}

void ShadowCopy::copy_base() const {
  const at::AutoDispatchBelowADInplaceOrView untracked;
  local.copy_(redistribute_local(base.local, base.mesh, base.layout, layout));
}

void ShadowCopy::write_back() const {
  const at::AutoDispatchBelowADInplaceOrView untracked;
  const at::Tensor values = redistribute_local(local, base.mesh, layout, base.layout);
  if (may_overlap(base.local) && !local.is_meta()) {
    copy_changes(base.local, values);
  } else {
    base.local.copy_(values);
  }
  if (base.shadow) base.shadow->write_back();
}

}  // namespace shardwise::dtensor
