#include "shardwise/dtensor/comparison.h"

#include <algorithm>
#include <variant>
#include <vector>

#include "shardwise/dtensor/dtensor.h"
#include "shardwise/dtensor/impl.h"
#include "shardwise/plan/text.h"

namespace shardwise::dtensor {
namespace {

std::vector<int> unreplicated_mesh_dims(const at::Tensor& tensor) {
  const Placements placements = is_dtensor(tensor) ? placements_of(tensor) : Placements();
  std::vector<int> dims;
  for (int dim = 0; dim < std::ssize(placements); ++dim) {
    if (!std::holds_alternative<Replicate>(placements[dim])) dims.push_back(dim);
  }
  return dims;
}

}  // namespace

bool may_have_replicas(const at::Tensor& tensor, const DeviceMesh& submesh) {
  return std::ranges::none_of(unreplicated_mesh_dims(tensor), [&](int dim) {
    const DeviceMesh owners = device_mesh_of(tensor).slice({&dim, 1});
    return std::ranges::all_of(
        submesh.ranks(), [&](int rank) { return std::ranges::count(owners.ranks(), rank) > 0; });
  });
}

comm::NamedTensors labelled_shards(const comm::NamedTensors& tensors,
                                   std::span<const DeviceMesh> apart) {
  Shape common;
  for (const DeviceMesh& mesh : apart) {
    common.insert(common.end(), mesh.coordinate().begin(), mesh.coordinate().end());
  }
  comm::NamedTensors shards;
  for (const auto& [name, tensor] : tensors) {
    Shape part = common;
    for (const int dim : unreplicated_mesh_dims(tensor)) {
      part.push_back(device_mesh_of(tensor).coordinate()[dim]);
    }
    shards[name + "@" + bracketed(part)] =
        is_dtensor(tensor) ? at::Tensor(contents_of(tensor).local.variable_data()) : tensor;
  }
  return shards;
}

std::map<std::string, std::string> find_differences(const DeviceMesh& submesh,
                                                    const comm::NamedTensors& tensors,
                                                    bool allow_rounding,
                                                    std::span<const DeviceMesh> apart) {
  std::map<std::string, std::string> by_name;
  for (const auto& [label, how] : comm::find_differences(
           submesh.group(0), submesh.device(), labelled_shards(tensors, apart), allow_rounding)) {
    by_name[label.substr(0, label.rfind('@'))] = how;
  }
  return by_name;
}

}  // namespace shardwise::dtensor
