#include "shardwise/dtensor/device_mesh.h"

#include <algorithm>
#include <set>
#include <sstream>
#include <utility>

#include <c10/util/StringUtil.h>
#include <c10/util/accumulate.h>
#include <c10/util/strides.h>

namespace shardwise {

DeviceMesh::DeviceMesh(at::Device device, std::vector<comm::Group> groups, std::vector<int> ranks,
                       std::vector<std::string> names) {
  Data data{device, std::move(groups), std::move(ranks), std::move(names)};
  for (const comm::Group& group : data.groups) {
    data.shape.push_back(group.size());
    data.coordinate.push_back(group.rank());
  }
  TORCH_CHECK_VALUE(!data.groups.empty(), "a mesh needs at least one dimension");
  TORCH_CHECK_VALUE(c10::multiply_integers(data.shape) == std::ssize(data.ranks),
                    "groups of sizes ", to_string(data.shape), " do not make a mesh of ",
                    data.ranks.size(), " ranks");
  const std::set distinct_names(data.names.begin(), data.names.end());
  TORCH_CHECK_VALUE(data.names.empty() || distinct_names.size() == data.groups.size(),
                    "a mesh of shape ", to_string(data.shape), " needs ", data.groups.size(),
                    " different names, got (", c10::Join(", ", data.names), ")");
  data_ = std::make_shared<const Data>(std::move(data));
}

int DeviceMesh::dim_named(const std::string& name) const {
  const auto found = std::ranges::find(names(), name);
  TORCH_CHECK_VALUE(found != names().end(), "no dimension is named '", name, "' in ",
                    to_string(*this));
  return static_cast<int>(found - names().begin());
}

DeviceMesh DeviceMesh::slice(std::span<const int> dims) const {
  const auto strides = c10::contiguous_strides(shape());
  std::int64_t origin = 0;
  for (int dim = 0; dim < ndim(); ++dim) {
    if (std::ranges::count(dims, dim) == 0) origin += coordinate()[dim] * strides[dim];
  }

  std::vector<comm::Group> groups;
  std::vector<std::string> kept_names;
  std::vector<std::int64_t> positions{origin};
  for (const int dim : dims) {
    TORCH_CHECK_VALUE(std::ranges::count(dims, dim) == 1, "mesh dimension ", dim,
                      " is named twice");
    groups.push_back(group(dim));
    if (!names().empty()) kept_names.push_back(names()[dim]);
    for (const std::int64_t start : std::exchange(positions, {})) {
      for (std::int64_t i = 0; i < shape()[dim]; ++i)
        positions.push_back(start + (i * strides[dim]));
    }
  }
  std::vector<int> kept_ranks(positions.size());
  std::ranges::transform(positions, kept_ranks.begin(), [&](auto at) { return ranks()[at]; });
  Data data =
      *DeviceMesh(device(), std::move(groups), std::move(kept_ranks), std::move(kept_names)).data_;
  data.root = root().data_;
  return DeviceMesh(std::make_shared<const Data>(std::move(data)));
}

std::optional<std::vector<int>> DeviceMesh::dims_in(const DeviceMesh& larger) const {
  std::vector<int> dims;
  for (int own = 0; own < ndim(); ++own) {
    const DeviceMesh submesh = slice({&own, 1});
    int dim = 0;
    while (dim < larger.ndim() &&
           (std::ranges::count(dims, dim) > 0 || larger.slice({&dim, 1}) != submesh))
      ++dim;
    if (dim == larger.ndim()) return std::nullopt;
    dims.push_back(dim);
  }
  return larger.slice(dims) == *this ? std::optional(dims) : std::nullopt;
}

std::optional<DeviceMesh> DeviceMesh::joined_with(const DeviceMesh& other) const {
  if (other.dims_in(*this)) return *this;
  if (dims_in(other)) return other;
  for (const DeviceMesh& parent : {root(), other.root()}) {
    const auto mine = dims_in(parent);
    const auto theirs = other.dims_in(parent);
    if (!mine || !theirs) continue;
    std::set<int> dims(mine->begin(), mine->end());
    dims.insert(theirs->begin(), theirs->end());
    return parent.slice(std::vector(dims.begin(), dims.end()));
  }
  return std::nullopt;
}

bool DeviceMesh::operator==(const DeviceMesh& other) const {
  return data_ == other.data_ || (device().type() == other.device().type() &&
                                  shape() == other.shape() && ranks() == other.ranks());
}

DeviceMesh init_device_mesh(comm::World& world, const Shape& shape,
                            std::vector<std::string> names) {
  TORCH_CHECK_VALUE(!shape.empty() && std::ranges::min(shape) > 0 &&
                        c10::multiply_integers(shape) == world.size(),
                    "a mesh of shape ", to_string(shape), " does not fit a job of ", world.size(),
                    " rank(s); its sizes must multiply to ", world.size());
  std::vector<comm::Group> groups;
  int stride = world.size();
  for (const std::int64_t size : shape) {
    stride /= static_cast<int>(size);
    const int own = world.rank() / stride % static_cast<int>(size);
    std::vector<int> ranks_along(size);
    for (int i = 0; i < size; ++i) ranks_along[i] = world.rank() + ((i - own) * stride);
    groups.push_back(size == world.size() ? world.group() : world.new_group(ranks_along));
  }
  return {at::kCPU, std::move(groups), world.group().job_ranks(), std::move(names)};
}

std::string to_string(const DeviceMesh& mesh) {
  std::ostringstream text;
  text << "DeviceMesh('" << mesh.device().type() << "', ";
  for (int dim = 0; dim < mesh.ndim(); ++dim) {
    text << (mesh.names().empty() ? "" : mesh.names()[dim] + "=") << mesh.shape()[dim] << ", ";
  }
  text << "ranks=[" << c10::Join(", ", mesh.ranks()) << "])";
  return text.str();
}

}  // namespace shardwise
