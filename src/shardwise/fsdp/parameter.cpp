#include "shardwise/fsdp/parameter.h"

#include <utility>
#include <vector>

#include "shardwise/dtensor/impl.h"
#include "shardwise/dtensor/redistribute.h"

namespace shardwise::fsdp {

Parameter::Parameter(const at::Tensor& weight, DeviceMesh mesh, bool offload_to_cpu)
    : mesh_(std::move(mesh)), offload_to_cpu_(offload_to_cpu) {
  TORCH_CHECK_VALUE(mesh_.ndim() <= 2,
                    "fully_shard takes a 1-D mesh, or a 2-D one of (replicate, shard), got ",
                    to_string(mesh_), "; pass a slice of it");
  TORCH_CHECK_TYPE(
      !weight.unsafeGetTensorImpl()->is_python_dispatch() && weight.layout() == at::kStrided,
      "fully_shard takes plain, dense parameters, but one of shape ", weight.sizes(),
      " is a DTensor, another subclass or sparse; list it in ignored_params");
  adopt(weight);
}

const at::Tensor& Parameter::local() const { return dtensor::contents_of(tensor_).local; }

Layout Parameter::layout_for(const at::Tensor& weight) const {
  std::vector<Placement> placements(mesh_.ndim());
  if (weight.dim() > 0) placements.back() = Shard{0};
  return Layout::of(placements, weight.sizes().vec(), mesh_.shape());
}

void Parameter::adopt(const at::Tensor& weight) {
  const Layout layout = layout_for(weight);
  const at::Tensor adopted =
      dtensor::impl_of(weight) != nullptr
          ? weight
          : dtensor::shard_whole(weight, mesh_, layout).set_requires_grad(weight.requires_grad());

  dtensor::Contents& contents = dtensor::impl_of(adopted)->mutable_contents();
  TORCH_CHECK_VALUE(contents.mesh == mesh_, "a parameter that was sharded on ", to_string(mesh_),
                    " is now on ", to_string(contents.mesh), "; use one mesh for it");
  const at::Device device = offload_to_cpu_ ? at::Device(at::kCPU) : mesh_.device();
  const bool is_misplaced = !adopted.is_meta() && adopted.device().type() != device.type();
  if (contents.layout != layout || is_misplaced || !adopted.is_contiguous()) {
    const at::AutoDispatchBelowADInplaceOrView untracked;
    const at::Tensor local =
        dtensor::redistribute_local(contents.local, mesh_, contents.layout, layout);
    adopted.set_data(dtensor::wrap(
        {(is_misplaced ? local.to(device) : local).clone(at::MemoryFormat::Contiguous), mesh_,
         layout},
        dtensor::Geometry::dense(adopted.sizes())));
  }
  contents.is_data_parallel = true;
  tensor_ = adopted;
}

at::Tensor Parameter::with_local(at::Tensor local) const {
  return dtensor::wrap({std::move(local), mesh_, dtensor::contents_of(tensor_).layout},
                       dtensor::Geometry::dense(tensor_.sizes()));
}

comm::ScopedLabel label_for(std::string label, const std::string& unit) {
  // An outermost unit is named for its class, with a number.
  return comm::ScopedLabel(std::move(label), unit.substr(0, unit.find(" #")));
}

const comm::Group& shard_group(const DeviceMesh& mesh) { return mesh.group(mesh.ndim() - 1); }

const comm::Group* replica_group(const DeviceMesh& mesh) {
  return mesh.ndim() == 2 && mesh.group(0).size() > 1 ? &mesh.group(0) : nullptr;
}

std::int64_t padded_numel(const Parameter& parameter) {
  const at::Tensor& tensor = parameter.tensor();
  if (!parameter.is_sharded() || tensor.numel() == 0) return tensor.numel();
  const std::int64_t rows = tensor.size(0);
  return tensor.numel() / rows * chunk(rows, shard_group(parameter.mesh()).size(), 0).size();
}

}  // namespace shardwise::fsdp
