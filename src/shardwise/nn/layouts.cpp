#include "shardwise/nn/layouts.h"

#include <numeric>
#include <utility>

#include "shardwise/autograd/nodes.h"
#include "shardwise/device/cpu_allocator.h"
#include "shardwise/dtensor/dtensor.h"
#include "shardwise/dtensor/impl.h"
#include "shardwise/dtensor/redistribute.h"

namespace shardwise::nn {
namespace {

using dtensor::contents_of;

DeviceMesh join(const DeviceMesh& mesh, const DeviceMesh& submesh) {
  const std::optional<DeviceMesh> joined = mesh.joined_with(submesh);
  TORCH_CHECK_VALUE(joined, "a layer that is parallel over ", to_string(submesh),
                    " got a DTensor on ", to_string(mesh),
                    "; take both from the dimensions of one mesh");
  return *joined;
}

}  // namespace

Joined::Joined(const at::Tensor& tensor, const DeviceMesh& submesh)
    : dtensor(is_dtensor(tensor)
                  ? tensor
                  : from_local(tensor, submesh, Placements{Replicate{}}, tensor.sizes().vec())),
      mesh(join(device_mesh_of(dtensor), submesh)),
      layout(contents_of(dtensor).layout.on(device_mesh_of(dtensor).dims_in(mesh).value())),
      axis{submesh.dims_in(mesh).value().at(0), submesh.shape().at(0)} {}

at::Tensor shard_weight(const at::Tensor& weight, const DeviceMesh& submesh, std::int64_t dim,
                        std::span<const std::int64_t> parts, std::optional<std::int64_t> groups,
                        std::optional<int> source) {
  TORCH_CHECK_VALUE(std::reduce(parts.begin(), parts.end()) == weight.size(dim), "parts of sizes ",
                    at::IntArrayRef(parts.data(), parts.size()), " do not make up ",
                    weight.size(dim), " features");
  if (submesh.device().is_cpu()) cache_cpu_memory();
  const Layout layout({{dim, Split::of_parts({0, submesh.shape().at(0)}, parts, groups)}}, {});
  const at::Tensor whole = distribute_tensor(weight, submesh, {Replicate{}}, source);
  return dtensor::shard_whole(contents_of(whole).local, submesh, layout);
}

at::Tensor place(const at::Tensor& tensor, const DeviceMesh& submesh, const Placement& placement) {
  const auto [dtensor, mesh, now, axis] = Joined(tensor, submesh);
  // The placement is first applied to the submesh alone, which also checks it against the shape.
  const Layout alone = Layout::of({&placement, 1}, tensor.sizes().vec(), submesh.shape());
  Layout layout = now.without(axis.mesh_dim);
  for (const auto& [dim, split] : alone.splits()) {
    const std::int64_t length = split.length();
    const std::int64_t parts = split.axes().front().split_factor;
    if (parts == 1 && now.split_or_whole(dim, length).has_axis(axis.mesh_dim)) return dtensor;
    layout = layout.with(
        dim, layout.split_or_whole(dim, length).refined({axis.mesh_dim, axis.size, parts}));
  }
  Layout::Partials partials = layout.partials();
  if (!alone.partials().empty()) partials[axis.mesh_dim] = alone.partials().at(0);
  return redistribute(dtensor, mesh, Layout(layout.splits(), std::move(partials)));
}

at::Tensor fan_out(const at::Tensor& tensor, const DeviceMesh& submesh) {
  at::Tensor whole = place(tensor, submesh, Replicate{});
  if (!whole.is_same(tensor)) return whole;  // Its backward reduces already.
  const dtensor::Contents& contents = contents_of(tensor);
  return autograd::connect(
      "FanOut", tensor, autograd::alias_versioned_by(tensor, tensor),
      [mesh = contents.mesh, layout = contents.layout.without_partials()](const at::Tensor& sum) {
        return is_dtensor(sum) ? redistribute(sum, mesh, layout) : sum;
      });
}

at::Tensor split_sequence(const at::Tensor& tensor, const DeviceMesh& submesh, std::int64_t dim) {
  if (submesh.device().is_cpu()) cache_cpu_memory();
  const auto [dtensor, mesh, now, axis] = Joined(tensor, submesh);
  const Split present = now.split_or_whole(dim, tensor.size(dim));
  if (!present.axes().empty() && present.axes().front().mesh_dim == axis.mesh_dim) return dtensor;
  // Sequence parallelism goes on within each rank's share.
  Split split = Split::zigzag(axis, tensor.size(dim));
  const Split others = present.without(axis.mesh_dim);
  for (const Split::Axis& other : others.axes()) split = split.refined(other);
  return redistribute(dtensor, mesh, now.without(axis.mesh_dim).with(dim, std::move(split)));
}

at::Tensor embedding(const at::Tensor& table, const at::Tensor& indices,
                     std::optional<std::int64_t> padding_index) {
  const dtensor::Contents& contents = contents_of(table);
  const Split* rows = contents.layout.split_of(0);
  if (rows == nullptr || rows->leaves_an_owner_empty() || contents.layout.splits().size() > 1) {
    return at::embedding(table, indices, padding_index.value_or(-1));
  }
  const at::Tensor positions = dtensor::local_positions(
      is_dtensor(indices) ? full_tensor(indices) : indices, *rows, contents.mesh);
  const std::int64_t padding =
      padding_index ? dtensor::local_positions(at::tensor(*padding_index), *rows, contents.mesh)
                          .item<std::int64_t>()
                    : -1;
  const at::Tensor found = at::embedding(to_local(table), positions.clamp_min(0), padding)
                               .masked_fill_(positions.lt(0).unsqueeze(-1), 0);
  return from_local(found, contents.mesh, contents.layout.summed_over(0), found.sizes().vec());
}

}  // namespace shardwise::nn
