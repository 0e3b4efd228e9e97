#include "shardwise/dtensor/rules/rules.h"

namespace shardwise::dtensor::rules {
namespace {

// A new tensor is split like its model if it has the model's shape, and is replicated otherwise.
Rule like(const Call& call) {
  const c10::IValue& size = call.argument("size");
  const Dims dims = distinct_dims(call.self().dim());
  if (size.isNone() || call.self().sizes().equals(size.toIntVector())) {
    return {.inputs = {dims}, .outputs = {dims}, .ignores_values = true};
  }
  return {.inputs = {Dims(dims.size())},
          .outputs = {Dims(size.toListRef().size())},
          .ignores_values = true};
}

// Autograd makes `.grad` this way, which must come out sharded like the gradient.
bool new_empty_strided(Call& call) {
  const at::Tensor& self = call.self();
  const Contents& contents = contents_of(self);
  const Shape size = call.argument("size").toIntVector();
  const at::Tensor model =
      at::empty_strided(size, call.argument("stride").toIntVector(), at::TensorOptions(at::kMeta));
  const auto options =
      self.options()
          .merge_in(at::TensorOptions().dtype(call.argument("dtype").toOptional<at::ScalarType>()))
          .merge_in(at::TensorOptions().device(call.argument("device").toOptional<at::Device>()));
  const bool is_alike = self.sizes().equals(size) && model.is_non_overlapping_and_dense();
  const Layout layout = is_alike ? contents.layout.without_partials() : Layout();
  const Geometry local =
      is_alike ? Geometry::dense(contents.local.sizes(), memory_order(model)) : Geometry::of(model);
  call.finish({wrap({at::empty_strided(local.sizes, local.strides, options), contents.mesh, layout},
                    Geometry::of(model))});
  return true;
}

bool is_same_size(Call& call) {
  call.finish({call.self().sizes() == call.operands()[1].tensor.sizes()});
  return true;
}

}  // namespace

void add_factory_rules(Table& table) {
  table.add({"empty_like", "zeros_like", "ones_like", "full_like", "new_empty", "new_zeros",
             "new_ones", "new_full", "is_pinned"},
            like);
  table.decompose({"new_empty_strided"}, new_empty_strided);
  table.decompose({"is_same_size"}, is_same_size);
}

}  // namespace shardwise::dtensor::rules
