#include "shardwise/dtensor/execute.h"

#include <algorithm>
#include <utility>

#include "shardwise/dtensor/redistribute.h"
#include "shardwise/dtensor/shadow_copy.h"

namespace shardwise::dtensor {
namespace {

const ShadowCopy* shadow_of(const Operand& operand) {
  return operand.contents != nullptr ? operand.contents->shadow.get() : nullptr;
}

// Whether `local` lies in memory as a kernel may expect from the geometry of `global`.
bool suits_kernel(const at::Tensor& local, const at::Tensor& global, const Plan::Input& input) {
  if ((local.is_conj() && !global.is_conj()) || (local.is_neg() && !global.is_neg())) return false;
  if (input.memory_order) return is_in_order(local, *input.memory_order);
  // The attention kernels take any strides, except that they assume a last one of 1.
  return global.stride(-1) != 1 || local.stride(-1) == 1;
}

class Execution {
 public:
  Execution(Call& call, const Plan& plan)
      : call_(call), plan_(plan), returns_views_(is_view(call.schema())) {}

  void run() {
    const auto operands = call_.operands();
    if (plan_.size) localize_size(*plan_.size);
    for (std::size_t i = 0; i < operands.size(); ++i) {
      if (!returns_views_) refresh_once(shadow_of(operands[i]));
      locals_.push_back(local_input(operands[i], plan_.inputs[i]));
      if (!locals_.back().is_same(operands[i].tensor)) call_.replace(operands[i], locals_.back());
    }
    if (plan_.takes_offset) localize_offset();

    call_.op().callBoxed(call_.stack());

    for (std::size_t i = 0; i < operands.size(); ++i) {
      if (operands[i].is_written) write_back(operands[i], plan_.inputs[i], locals_[i]);
    }
    if (!refreshed_.empty()) write_back_shadows();
    const auto& returns = call_.schema().returns();
    const auto results = std::span(call_.stack()).last(returns.size());
    for (std::size_t i = 0; i < returns.size(); ++i) wrap_result(results[i], returns[i]);
  }

 private:
  const DeviceMesh& mesh_of(int operand) const { return call_.operands()[operand].contents->mesh; }

  void refresh_once(const ShadowCopy* shadow) {
    if (shadow == nullptr || std::ranges::count(refreshed_, shadow) > 0) return;
    refresh_once(shadow->base.shadow.get());
    shadow->copy_base();
    refreshed_.push_back(shadow);
  }

  at::Tensor local_input(const Operand& operand, const Plan::Input& input) {
    if (input.mesh_operand == Plan::kNoMesh) return operand.tensor;
    const DeviceMesh& mesh = mesh_of(input.mesh_operand);
    if (operand.contents != nullptr) {
      TORCH_CHECK_VALUE(operand.contents->mesh == mesh, name_of(call_.op()),
                        " got DTensors on different meshes: ", to_string(mesh), " and ",
                        to_string(operand.contents->mesh),
                        "; redistribute one to the mesh of the other");
    }
    if (returns_views_ && operand.argument == 0) return base_of_views(operand, input.layout);
    const at::Tensor& global = operand.tensor;
    if (input.layout != operand.layout()) {
      return for_kernel(redistribute_local(operand.local(), mesh, operand.layout(), input.layout),
                        global, input);
    }
    if (operand.contents == nullptr) return global;
    at::Tensor local = for_kernel(operand.local(), global, input);
    if (!plan_.keeps_strides || local.strides() == global.strides()) return local;
    return has_strides(local, global.strides()) ? local.as_strided(local.sizes(), global.strides())
                                                : copy_with_strides(local, global.strides());
  }

  static at::Tensor for_kernel(const at::Tensor& local, const at::Tensor& global,
                               const Plan::Input& input) {
    return suits_kernel(local, global, input) ? local : copy_in_order(local, memory_order(global));
  }

  const at::Tensor& base_of_views(const Operand& operand, const Layout& layout) {
    const at::Tensor& global = operand.tensor;
    if (plan_.needs_shadow) new_shadow_ = ShadowCopy::of(global, layout, memory_order(global));
    const at::Tensor& base = new_shadow_ ? new_shadow_->local : operand.local();
    if (plan_.can_view == nullptr || plan_.can_view(call_, base)) return base;
    new_shadow_ = ShadowCopy::of(global, layout, /*order=*/{});
    return new_shadow_->local;
  }

  void localize_size(const Shape& size) {
    const Plan::Output& output = plan_.outputs.front();
    c10::IValue& argument = call_.arguments()[plan_.size_argument];
    // Usually the dispatcher has made the list for this call alone.
    if (argument.use_count() > 1 || argument.toListRef().size() != size.size()) argument = size;
    const c10::List<c10::IValue> local = argument.toList();
    const Shape& coordinate = mesh_of(output.mesh_operand).coordinate();
    for (std::int64_t dim = 0; dim < std::ssize(size); ++dim) {
      const Split* split = output.layout.split_of(dim);
      local.set(dim, split != nullptr ? split->size_of(split->owner_at(coordinate)) : size[dim]);
    }
  }

  void localize_offset() const {
    const std::int64_t shift = locals_.front().storage_offset() - call_.self().storage_offset();
    call_.set_argument("storage_offset", call_.argument("storage_offset").toInt() + shift);
  }

  void write_back(const Operand& operand, const Plan::Input& input, const at::Tensor& local) const {
    // Autograd counts the writes to single arguments; those to lists it leaves to the kernel.
    if (operand.item != Operand::kNotInList && !operand.tensor.is_inference()) {
      operand.tensor.unsafeGetTensorImpl()->bump_version();
    }
    if (input.mesh_operand == Plan::kNoMesh) return;
    const DeviceMesh mesh = mesh_of(input.mesh_operand);
    const bool was_resized =
        input.layout.splits().empty() && local.sizes() != operand.tensor.sizes();
    if (was_resized) {
      operand.tensor.unsafeGetTensorImpl()->shallow_copy_from(local.getIntrusivePtr());
    } else if (input.layout != operand.layout() ||
               (!local.is_same(operand.local()) && !local.is_alias_of(operand.local()))) {
      operand.local().copy_(redistribute_local(local, mesh, input.layout, operand.layout()));
    }
  }

  // A shadow copy is written back whole, so it must first get what the op has written by other
  // ways.
  void write_back_shadows() const {
    const bool has_other_writes =
        std::ranges::count(call_.operands(), true, &Operand::is_written) > 1;
    std::vector<std::pair<const Operand*, at::Tensor>> written;
    for (const Operand& operand : call_.operands()) {
      if (!operand.is_written || shadow_of(operand) == nullptr) continue;
      written.emplace_back(&operand, has_other_writes ? operand.local().clone() : at::Tensor());
    }
    for (const auto& [operand, values] : written) {
      if (has_other_writes) {
        shadow_of(*operand)->refresh();
        operand->local().copy_(values);
      }
      shadow_of(*operand)->write_back();
    }
  }

  void wrap_result(c10::IValue& result, const c10::Argument& declared) {
    if (result.isTensor()) {
      result = wrap_tensor(std::move(result).toTensor(), declared);
    } else if (result.isTensorList()) {
      c10::List<at::Tensor> wrapped;
      for (const c10::IValue& item : result.toListRef()) {
        wrapped.push_back(wrap_tensor(item.toTensor(), declared));
      }
      result = std::move(wrapped);
    }
  }

  at::Tensor wrap_tensor(at::Tensor local, const c10::Argument& declared) {
    const Plan::Output& output = plan_.outputs[std::min(wrapped_++, plan_.outputs.size() - 1)];
    if (is_written(declared)) {
      for (std::size_t i = 0; i < locals_.size(); ++i) {
        const Operand& operand = call_.operands()[i];
        if (operand.is_written && locals_[i].is_same(local)) return operand.tensor;
      }
    }
    if (!local.defined() || output.mesh_operand == Plan::kNoMesh) return local;
    TORCH_CHECK_NOT_IMPLEMENTED(local.layout() == at::kStrided, name_of(call_.op()), " gives a ",
                                local.layout(),
                                " tensor, and DTensors are dense; call it on "
                                "full_tensor()");

    Contents contents{std::move(local), mesh_of(output.mesh_operand), output.layout};
    const Contents* base = call_.operands().front().contents;
    contents.is_data_parallel = std::ranges::any_of(call_.operands(), [&](const Operand& operand) {
      return operand.contents != nullptr && operand.contents->is_data_parallel &&
             (returns_views_ || call_.schema().name() == "aten::_to_copy" ||
              at::GradMode::is_enabled());
    });
    if (!returns_views_) return wrap_new(std::move(contents), output);

    contents.shadow = new_shadow_ || base == nullptr ? new_shadow_ : base->shadow;
    const at::Tensor& self = call_.self();
    if (call_.schema().name() != "aten::detach") note_view_of(self);
    if (!output.view) {
      const Geometry geometry = Geometry::of(contents.local);
      return wrap_view(std::move(contents), geometry, self);
    }
    Geometry geometry = *output.view;
    geometry.offset += self.storage_offset() * self.element_size() / contents.local.element_size();
    return wrap_view(std::move(contents), geometry, self);
  }

  static at::Tensor wrap_new(Contents&& contents, const Plan::Output& output) {
    at::Tensor& local = contents.local;
    if (!output.memory_order) {
      const Geometry geometry{c10::DimVector(local.sizes()), c10::DimVector(local.strides()),
                              local.storage_offset()};
      return wrap(std::move(contents), geometry);
    }
    // An op that runs whole has one planned order, though its results may differ in rank.
    const bool fits = std::ssize(*output.memory_order) == local.dim();
    const at::IntArrayRef order = fits ? at::IntArrayRef(*output.memory_order) : at::IntArrayRef();
    if (!is_in_order(local, order)) local = copy_in_order(local, order);
    c10::DimVector sizes(local.sizes());
    for (const auto& [dim, split] : output.layout.splits()) sizes[dim] = split.length();
    return wrap(std::move(contents), Geometry::dense(sizes, order));
  }

  Call& call_;
  const Plan& plan_;
  bool returns_views_;
  c10::SmallVector<at::Tensor, 4> locals_;
  c10::SmallVector<const ShadowCopy*, 2> refreshed_;
  std::shared_ptr<const ShadowCopy> new_shadow_;
  std::size_t wrapped_ = 0;
};

}  // namespace

void execute(Call& call, const Plan& plan) { Execution(call, plan).run(); }

bool works_on_copies(const Call& call, const Plan& plan) {
  return !std::ranges::equal(
      call.operands(), plan.inputs, [](const Operand& operand, const Plan::Input& input) {
        return input.layout == operand.layout() && shadow_of(operand) == nullptr &&
               suits_kernel(operand.local(), operand.tensor, input);
      });
}

}  // namespace shardwise::dtensor
