#include "shardwise/fsdp/parameter.h"

#include <utility>
#include <vector>

#include "shardwise/dtensor/dtensor.h"
#include "shardwise/dtensor/impl.h"
#include "shardwise/dtensor/redistribute.h"

namespace shardwise::fsdp {

Parameter::Parameter(const at::Tensor& weight, DeviceMesh mesh, bool offload_to_cpu)
    : mesh_(std::move(mesh)), joint_mesh_(mesh_), offload_to_cpu_(offload_to_cpu) {
  TORCH_CHECK_VALUE(mesh_.ndim() <= 2,
                    "fully_shard takes a 1-D mesh, or a 2-D one of (replicate, shard), got ",
                    to_string(mesh_), "; pass a slice of it");
  if (is_dtensor(weight)) {
    const dtensor::Contents& inner = dtensor::contents_of(weight);
    const std::size_t inner_ranks = inner.mesh.ranks().size();
    const std::optional<DeviceMesh> joined = mesh_.joined_with(inner.mesh);
    TORCH_CHECK_TYPE(
        joined && joined->ranks().size() == mesh_.ranks().size() * inner_ranks, "fully_shard on ",
        to_string(mesh_), " got a parameter of shape ", weight.sizes(), " that is a DTensor on ",
        to_string(inner.mesh),
        "; take the two from different dimensions of one mesh, or list it in ignored_params");
    inner_ = {inner.mesh, inner_ranks == 1 ? Layout() : inner.layout.without_partials()};
    joint_mesh_ = *joined;
  } else {
    TORCH_CHECK_TYPE(
        !weight.unsafeGetTensorImpl()->is_python_dispatch() && weight.layout() == at::kStrided,
        "fully_shard takes dense tensors and shardwise's DTensors, but a parameter of shape ",
        weight.sizes(), " is another subclass or sparse; list it in ignored_params");
  }
  adopt(weight);
}

std::shared_ptr<Parameter> Parameter::for_copy(const at::Tensor& copy) const {
  auto twin = std::make_shared<Parameter>(*this);
  twin->pooled.reset();
  twin->install_count = 0;
  twin->adopt(copy);
  return twin;
}

const at::Tensor& Parameter::local() const { return dtensor::contents_of(tensor_).local; }

Layout Parameter::layout_for(const at::Tensor& weight) const {
  Layout layout = inner_ ? inner_->layout.on(inner_->mesh.dims_in(joint_mesh_).value()) : Layout();
  if (weight.dim() == 0) return layout;
  const Split rows = layout.split_or_whole(0, weight.size(0));
  const Split shards =
      rows.refined({mesh_.dims_in(joint_mesh_).value().back(), mesh_.shape().back()});
  // Placements apply from left to right, so an earlier mesh dimension that cuts last is strided.
  std::vector<Split::Axis> axes = shards.axes();
  for (const Split::Axis& axis : rows.axes()) {
    if (axis.mesh_dim > axes.back().mesh_dim)
      axes.back().split_factor *= axis.size * axis.split_factor;
  }
  return layout.with(0, Split(std::move(axes), shards.blocks()));
}

void Parameter::adopt(const at::Tensor& weight) {
  const Layout layout = layout_for(weight);
  at::Tensor adopted = weight;
  if (!is_dtensor(weight) ||
      (inner_ && device_mesh_of(weight) == inner_->mesh && !weight.is_same(tensor_))) {
    const at::AutoDispatchBelowADInplaceOrView untracked;
    adopted =
        dtensor::wrap(
            {dtensor::piece_of(weight, joint_mesh_, layout).clone(at::MemoryFormat::Contiguous),
             joint_mesh_, layout},
            dtensor::Geometry::dense(weight.sizes()))
            .set_requires_grad(weight.requires_grad());
  }

  dtensor::Contents& contents = dtensor::impl_of(adopted)->mutable_contents();
  TORCH_CHECK_VALUE(contents.mesh == joint_mesh_, "a parameter that was sharded on ",
                    to_string(joint_mesh_), " is now on ", to_string(contents.mesh),
                    "; use one mesh for it");
  const at::Device device = offload_to_cpu_ ? at::Device(at::kCPU) : mesh_.device();
  const bool is_misplaced = !adopted.is_meta() && adopted.device() != device;
  if (contents.layout != layout || is_misplaced || !adopted.is_contiguous()) {
    const at::AutoDispatchBelowADInplaceOrView untracked;
    const at::Tensor local =
        dtensor::redistribute_local(contents.local, joint_mesh_, contents.layout, layout);
    adopted.set_data(dtensor::wrap(
        {(is_misplaced ? local.to(device) : local).clone(at::MemoryFormat::Contiguous), joint_mesh_,
         layout},
        dtensor::Geometry::dense(adopted.sizes())));
  }
  contents.is_data_parallel = true;
  tensor_ = std::move(adopted);
}

Shape Parameter::full_shape() const {
  Shape shape = tensor_.sizes().vec();
  return inner_ ? inner_->layout.local_shape(std::move(shape), inner_->mesh.coordinate()) : shape;
}

at::Tensor Parameter::on_inner_mesh(const at::Tensor& full_weight) const {
  if (!inner_) return full_weight;
  at::Tensor weight = from_local(full_weight, inner_->mesh, inner_->layout, tensor_.sizes().vec());
  if (full_weight.requires_grad() && !weight.requires_grad()) weight.set_requires_grad(true);
  return weight;
}

at::Tensor Parameter::gather() const {
  const at::NoGradGuard no_grad;
  if (!inner_) return full_tensor(tensor_);
  return dtensor::piece_of(tensor_, inner_->mesh, inner_->layout).clone();
}

at::Tensor Parameter::with_local(at::Tensor local) const {
  return dtensor::wrap({std::move(local), joint_mesh_, dtensor::contents_of(tensor_).layout},
                       dtensor::Geometry::dense(tensor_.sizes()));
}

void take_first_ranks_values(const DeviceMesh& mesh, const comm::NamedTensors& tensors) {
  const comm::ScopedLabel label("the initial weights in fully_shard");
  for (int dim = 0; dim < mesh.ndim(); ++dim) {
    if (mesh.shape()[dim] > 1) comm::copy_from_first_rank(mesh.group(dim), mesh.device(), tensors);
  }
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
  Shape shape = parameter.full_shape();
  if (!shape.empty()) shape[0] = chunk(shape[0], shard_group(parameter.mesh()).size(), 0).size();
  return c10::multiply_integers(shape);
}

}  // namespace shardwise::fsdp
