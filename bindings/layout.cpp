#include "bindings.h"
#include "shardwise/layout/placement.h"

namespace shardwise::bindings {
namespace {

// Placements are values: equal, hashable and picklable by their constructor's arguments.
template <class T>
py::class_<T> placement(py::module_& module, const char* name, const char* doc,
                        py::tuple (*arguments)(const T&)) {
  const auto is_on = [](const T& self, std::optional<std::int64_t> dim) {
    if constexpr (requires { self.dim; }) {
      return dim.value_or(self.dim) == self.dim;
    } else {
      return false;
    }
  };
  py::class_<T> type(module, name, doc);
  type.attr("__module__") = "shardwise";
  type.def(
          "__eq__", [](const T& self, const T& other) { return self == other; }, py::is_operator())
      .def("__hash__", [](const T& self) { return std::hash<std::string>()(to_string(self)); })
      .def("__str__", [](const T& self) { return to_string(self); })
      .def("__repr__",
           [=](const T& self) {
             const py::object texts =
                 py::module_::import("builtins")
                     .attr("map")(py::module_::import("builtins").attr("repr"), arguments(self));
             return py::str("{}({})").format(name, py::str(", ").attr("join")(texts));
           })
      .def("__reduce__",
           [=](const T& self) { return py::make_tuple(py::type::of<T>(), arguments(self)); })
      .def("is_shard", is_on, py::arg("dim") = py::none())
      .def("is_replicate", [](const T&) { return std::is_same_v<T, Replicate>; })
      .def("is_partial", [](const T&) { return std::is_same_v<T, Partial>; });
  return type;
}

}  // namespace

void bind_layout(py::module_& module) {
  placement<Replicate>(module, "Replicate", "Every rank holds the same values.",
                       [](const Replicate&) { return py::tuple(); })
      .def(py::init());

  placement<Shard>(module, "Shard", "Dimension `dim` is cut as `torch.chunk` cuts it.",
                   [](const Shard& self) -> py::tuple { return py::make_tuple(self.dim); })
      .def(py::init<std::int64_t>(), py::arg("dim"))
      .def_readonly("dim", &Shard::dim);

  placement<StridedShard>(module, "StridedShard",
                          "Dimension `dim` is cut into parts, and each part is sharded.",
                          [](const StridedShard& self) -> py::tuple {
                            return py::make_tuple(self.dim, self.split_factor);
                          })
      .def(py::init<std::int64_t, std::int64_t>(), py::arg("dim"), py::arg("split_factor") = 2)
      .def_readonly("dim", &StridedShard::dim)
      .def_readonly("split_factor", &StridedShard::split_factor);

  placement<Partial>(
      module, "Partial", "The value is the sum, avg, max or min of what the ranks hold.",
      [](const Partial& self) -> py::tuple { return py::make_tuple(name_of(self.reduction)); })
      .def(py::init([](std::string_view name) { return Partial{reduction_named(name)}; }),
           py::arg("reduce_op") = "sum")
      .def_property_readonly("reduce_op",
                             [](const Partial& self) { return name_of(self.reduction); });
}

}  // namespace shardwise::bindings
