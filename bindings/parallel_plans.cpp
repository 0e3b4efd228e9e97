#include <algorithm>
#include <array>
#include <string_view>
#include <tuple>

#include "arguments.h"
#include "bindings.h"
#include "shardwise/plan/mesh_sizes.h"
#include "shardwise/plan/tensor_splits.h"

namespace shardwise::bindings {
namespace {

using tensor_splits::Kind;

constexpr auto kKindNames = std::to_array<std::string_view>({"column", "gathered", "row"});

// `layer` and `attention` are from a model's description. Linear layers outside of attention have
// None for the second.
using DescribedLinear = std::tuple<py::object, py::object, bool, bool>;

tensor_splits::Linear linear_from(const DescribedLinear& described) {
  const auto& [layer, attention, is_input_projection, is_interleaved] = described;
  const auto count_of = [owner = attention](const char* name) {
    return py::getattr(owner, name, py::none()).cast<std::optional<std::int64_t>>().value_or(0);
  };
  tensor_splits::Linear linear{.inputs = layer.attr("inputs").cast<std::int64_t>(),
                               .outputs = layer.attr("outputs").cast<std::int64_t>(),
                               .is_input_projection = is_input_projection,
                               .is_interleaved = is_interleaved,
                               .heads = count_of("heads"),
                               .head_size = count_of("head_size")};
  if (const auto name = layer.attr("split").cast<std::optional<std::string>>()) {
    linear.kind = static_cast<Kind>(std::ranges::find(kKindNames, *name) - kKindNames.begin());
  }
  return linear;
}

}  // namespace

void bind_parallel_plans(py::module_& module) {
  module.def(
      "split_linears",
      [](const std::vector<DescribedLinear>& described, int ranks) {
        std::vector<tensor_splits::Linear> linears;
        std::ranges::transform(described, std::back_inserter(linears), linear_from);
        py::list splits;
        for (const auto& split : tensor_splits::split_linears(linears, ranks)) {
          py::object parts = py::int_(split.equal_parts);
          if (!split.parts.empty()) parts = py::tuple(py::cast(split.parts));
          splits.append(
              py::make_tuple(kKindNames.at(static_cast<int>(split.kind)), parts, split.groups));
        }
        return splits;
      },
      "Takes each layer with its attention and with whether it is an input projection and "
      "interleaved. Returns its kind, parts and groups.");

  module.def(
      "split_experts",
      [](const py::dict& stacks, std::int64_t hidden) {
        const py::list names(stacks);
        const auto shapes = py::list(stacks.attr("values")()).cast<std::vector<Shape>>();
        py::dict splits;
        for (std::size_t i = 0; const auto& split : tensor_splits::split_experts(shapes, hidden)) {
          if (split) {
            splits[names[i]] =
                py::make_tuple(split->dim, py::tuple(py::cast(split->parts)), split->groups);
          }
          ++i;
        }
        return splits;
      },
      "Takes the shapes of weights by name. Returns the dimension, parts and groups of those that "
      "are split.");

  module.def(
      "mesh_sizes",
      [](const py::object& parallel, int ranks) {
        const auto degree = [&](const char* name) { return saturated(parallel.attr(name)); };
        Degrees degrees{.pipeline = degree("pipeline"),
                        .replicate = degree("replicate"),
                        .context = degree("context"),
                        .tensor = degree("tensor"),
                        .expert = degree("expert")};
        if (py::isinstance<py::int_>(parallel.attr("shard"))) degrees.shard = degree("shard");
        return py::dict(py::cast(mesh_sizes(degrees, ranks)));
      },
      "Takes a recipe's `parallel` section, and returns the size of each dimension by name.");
}

}  // namespace shardwise::bindings
