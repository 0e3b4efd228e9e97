#include "shardwise/dtensor/redistribute.h"

#include <algorithm>
#include <utility>
#include <vector>

#include "shardwise/dtensor/impl.h"
#include "shardwise/layout/redistribution.h"

namespace shardwise::dtensor {
namespace {

using redistribution::Gather;
using redistribution::Keep;
using redistribution::Reduce;
using redistribution::Unreduce;

at::Tensor run(const Reduce& step, const at::Tensor& local, const DeviceMesh& mesh) {
  const at::Tensor value = local.to(mesh.device(), local.scalar_type(), /*non_blocking=*/false,
                                    /*copy=*/true, at::MemoryFormat::Contiguous);
  mesh.group(step.mesh_dim).all_reduce(value, step.reduction);
  return value.to(local.device());
}

at::Tensor run(const Gather& step, const at::Tensor& local, const DeviceMesh& mesh) {
  const Split& split = step.split;
  const comm::Group& group = mesh.group(split.axes().back().mesh_dim);
  const std::int64_t first_owner = split.owner_at(mesh.coordinate()) - group.rank();

  // Not every backend gathers tensors of different sizes.
  Shape padded = local.sizes().vec();
  for (int member = 0; member < group.size(); ++member) {
    padded[step.dim] = std::max(padded[step.dim], split.size_of(first_owner + member));
  }
  const at::Tensor mine = at::empty(padded, local.options().device(mesh.device()));
  mine.narrow(step.dim, 0, local.size(step.dim)).copy_(local);
  const at::Tensor shards = group.all_gather(mine);

  std::vector<at::Tensor> blocks;
  std::vector<std::int64_t> taken(group.size());
  std::int64_t start = 0;
  for (const auto& [stop, owner] : split.blocks()) {
    const std::int64_t size = stop - std::exchange(start, stop);
    const std::int64_t member = owner - first_owner;
    if (member < 0 || member >= group.size()) continue;
    blocks.push_back(shards[member].narrow(step.dim, taken[member], size));
    taken[member] += size;
  }
  return blocks.empty() ? local : at::cat(blocks, step.dim).to(local.device());
}

at::Tensor run(const Keep& step, const at::Tensor& local, const DeviceMesh& mesh) {
  std::vector<at::Tensor> blocks;
  for (const Interval& block : step.split.intervals_of(step.split.owner_at(mesh.coordinate()))) {
    blocks.push_back(local.narrow(step.dim, block.start, block.size()));
  }
  if (blocks.empty()) return local.narrow(step.dim, 0, 0);
  return blocks.size() == 1 ? blocks.front() : at::cat(blocks, step.dim);
}

at::Tensor run(const Unreduce& step, const at::Tensor& local, const DeviceMesh& mesh) {
  // The value and zeros sum exactly, where equal fractions would round.
  const bool keeps = step.reduction != Reduction::kSum || mesh.coordinate()[step.mesh_dim] == 0;
  return keeps ? local : at::zeros_like(local);
}

}  // namespace

at::Tensor redistribute_local(at::Tensor local, const DeviceMesh& mesh, const Layout& from,
                              const Layout& to) {
  if (from == to) return local;
  const at::AutoDispatchBelowADInplaceOrView untracked;
  if (local.is_meta()) {
    Shape shape = local.sizes().vec();
    for (const auto& [dim, split] : from.splits()) shape[dim] = split.length();
    return at::empty(to.local_shape(std::move(shape), mesh.coordinate()), local.options());
  }
  const comm::ScopedLabel label("a DTensor's redistribution");
  for (const auto& step : redistribution::plan(from, to)) {
    local = std::visit([&](const auto& one) { return run(one, local, mesh); }, step);
  }
  return local;
}

at::Tensor shard_whole(const at::Tensor& whole, const DeviceMesh& mesh, const Layout& layout) {
  const at::AutoDispatchBelowADInplaceOrView untracked;
  at::Tensor local =
      redistribute_local(whole, mesh, Layout(), layout).clone(at::MemoryFormat::Contiguous);
  return wrap({std::move(local), mesh, layout}, Geometry::dense(whole.sizes()));
}

}  // namespace shardwise::dtensor
