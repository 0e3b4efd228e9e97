#include <utility>

#include "arguments.h"
#include "bindings.h"
#include "shardwise/comm/differentiable.h"

namespace shardwise::bindings {
namespace {

bool is_tensor(const py::object& value) {
  return py::isinstance(value, py::module_::import("torch").attr("Tensor"));
}

at::Tensor plain_tensor(const py::object& value) {
  if (!is_tensor(value)) {
    throw py::type_error(
        formatted("expected a tensor, got a {}", py::type::of(value).attr("__name__")));
  }
  // The package also knows PyTorch's DTensor.
  if (py::module_::import("shardwise._dtensor.tensor").attr("is_dtensor")(value).cast<bool>()) {
    throw py::type_error(
        "expected a plain tensor, got a DTensor; use to_local() or redistribute()");
  }
  return value.cast<at::Tensor>();
}

Reduction reduction_from(const py::object& op) {
  if (!py::isinstance<py::str>(op)) {
    throw py::type_error(formatted(R"(op must be "sum", "avg", "max" or "min", got {!r})", op));
  }
  return reduction_named(op.cast<std::string>());
}

comm::Group::Splits splits_from(const py::object& splits) {
  if (splits.is_none()) return {};
  const py::object counts = is_tensor(splits) ? splits.attr("tolist")() : splits;
  return converted<comm::Group::Splits>(py::list(counts), "a number of rows for each rank");
}

// Returns `collective(tensor, group)`, which may wait for other ranks.
template <class Collective>
auto on_group(const py::object& t, const py::object& group, const Collective& collective) {
  const at::Tensor tensor = plain_tensor(t);
  const comm::Group members = group_from(group);
  const py::gil_scoped_release without_gil;
  return collective(tensor, members);
}

void bind_even_collectives(py::module_& module) {
  module.def(
      "all_gather",
      [](const py::object& t, std::int64_t dim, const py::object& group) {
        return on_group(t, group, [&](const at::Tensor& tensor, const comm::Group& members) {
          return collectives::all_gather(tensor, dim, members);
        });
      },
      py::arg("t"), py::arg("dim") = 0, py::arg("group") = py::none(),
      "The ranks' tensors, all of one shape, joined along `dim`.");
  module.def(
      "reduce_scatter",
      [](const py::object& t, std::int64_t dim, const py::object& group, const py::object& op) {
        const Reduction reduction = reduction_from(op);
        return on_group(t, group, [&](const at::Tensor& tensor, const comm::Group& members) {
          return collectives::reduce_scatter(tensor, dim, members, reduction);
        });
      },
      py::arg("t"), py::arg("dim") = 0, py::arg("group") = py::none(), py::arg("op") = "sum",
      "This rank's even share, along `dim`, of the reduction over all ranks.");
  module.def(
      "all_reduce",
      [](const py::object& t, const py::object& group, const py::object& op) {
        const Reduction reduction = reduction_from(op);
        return on_group(t, group, [&](const at::Tensor& tensor, const comm::Group& members) {
          return collectives::all_reduce(tensor, members, reduction);
        });
      },
      py::arg("t"), py::arg("group") = py::none(), py::arg("op") = "sum",
      "The reduction over all ranks. Ranks that tie for a max or min share its gradient.");
  module.def(
      "all_to_all",
      [](const py::object& t, std::int64_t split, std::int64_t concat, const py::object& group) {
        return on_group(t, group, [&](const at::Tensor& tensor, const comm::Group& members) {
          return collectives::all_to_all(tensor, split, concat, members);
        });
      },
      py::arg("t"), py::arg("split_dim") = 0, py::arg("concat_dim") = 0,
      py::arg("group") = py::none(),
      "Sends each rank its even share along `split_dim`, and joins what comes along `concat_dim`.");
}

template <class Collective>
void bind_with_splits(py::module_& module, const char* name, Collective collective,
                      const char* doc) {
  module.def(
      name,
      [collective](const py::object& t, const py::object& output_splits,
                   const py::object& input_splits, const py::object& group) {
        const comm::Group::Splits outputs = splits_from(output_splits);
        const comm::Group::Splits inputs = splits_from(input_splits);
        return on_group(t, group, [&](const at::Tensor& tensor, const comm::Group& members) {
          return collective(tensor, outputs, inputs, members);
        });
      },
      py::arg("t"), py::arg("output_splits") = py::none(), py::arg("input_splits") = py::none(),
      py::arg("group") = py::none(), doc);
}

}  // namespace

void bind_collectives(py::module_& module) {
  using collectives::AsyncAllToAll;
  py::class_<AsyncAllToAll>(module, "AsyncAllToAll", "An all-to-all in flight.")
      .def("wait", &AsyncAllToAll::wait, WithoutGil(), "Returns the rows that came.");

  bind_even_collectives(module);
  bind_with_splits(
      module, "all_to_all_single", &collectives::all_to_all_single,
      "Sends rank r the next `input_splits[r]` rows, and gets `output_splits[r]` rows from it.\n\n"
      "None means even shares of the rows of `t`.");
  bind_with_splits(
      module, "all_to_all_single_async",
      [](const auto&... arguments) { return AsyncAllToAll(arguments...); },
      "Starts `all_to_all_single`. `t` must not change until `.wait()` has returned the result.");
}

}  // namespace shardwise::bindings
