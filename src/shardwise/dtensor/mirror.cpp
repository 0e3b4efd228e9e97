#include "shardwise/dtensor/mirror.h"

#include "shardwise/dtensor/redistribute.h"

namespace shardwise::dtensor {

std::shared_ptr<const Mirror> Mirror::of(const at::Tensor& base, const Layout& layout) {
  const Contents& contents = contents_of(base);
  const Geometry geometry = Geometry::dense(
      layout.local_shape(base.sizes().vec(), contents.mesh.coordinate()), memory_order(base));
  return std::make_shared<const Mirror>(Mirror{
      at::empty_strided(geometry.sizes, geometry.strides, base.options()), layout, contents});
}

void Mirror::refresh() const {
  const at::AutoDispatchBelowADInplaceOrView untracked;
  if (base.mirror) base.mirror->refresh();
  local.copy_(redistribute_local(base.local, base.mesh, base.layout, layout));
}

void Mirror::carry_back() const {
  const at::AutoDispatchBelowADInplaceOrView untracked;
  base.local.copy_(redistribute_local(local, base.mesh, layout, base.layout));
  if (base.mirror) base.mirror->carry_back();
}

}  // namespace shardwise::dtensor
