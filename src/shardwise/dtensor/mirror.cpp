#include "shardwise/dtensor/mirror.h"

#include "shardwise/dtensor/redistribute.h"

namespace shardwise::dtensor {

std::shared_ptr<const Mirror> Mirror::of(const at::Tensor& base) {
  const Contents& contents = contents_of(base);
  const Geometry geometry = Geometry::dense(base.sizes(), memory_order(base));
  return std::make_shared<const Mirror>(
      Mirror{at::empty_strided(geometry.sizes, geometry.strides, base.options()), contents});
}

void Mirror::refresh() const {
  const at::AutoDispatchBelowADInplaceOrView untracked;
  whole.copy_(redistribute_local(base.local, base.mesh, base.layout, Layout()));
}

void Mirror::carry_back() const {
  const at::AutoDispatchBelowADInplaceOrView untracked;
  base.local.copy_(redistribute_local(whole, base.mesh, Layout(), base.layout));
}

}  // namespace shardwise::dtensor
