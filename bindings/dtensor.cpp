#include "shardwise/dtensor/dtensor.h"

#include <utility>

#include <torch/csrc/autograd/python_variable.h>

#include "bindings.h"
#include "shardwise/dtensor/dispatch.h"
#include "shardwise/dtensor/impl.h"

namespace shardwise::bindings {
namespace {

using ProcessGroupPtr = c10::intrusive_ptr<c10d::ProcessGroup>;

PyTypeObject* dtensor_type = nullptr;

// Torch keeps a tensor's Python object for as long as the tensor lives.
void give_python_type(const at::Tensor& tensor) {
  const py::gil_scoped_acquire gil;
  if (!py::reinterpret_steal<py::object>(THPVariable_Wrap(tensor, dtensor_type))) {
    throw py::error_already_set();
  }
}

void bind_mesh(py::module_& module) {
  py::class_<DeviceMesh>(module, "DeviceMesh")
      .def(py::init([](at::Device device, const std::vector<ProcessGroupPtr>& groups,
                       std::vector<int> ranks, std::vector<std::string> names) {
             return DeviceMesh(device, std::vector<comm::Group>(groups.begin(), groups.end()),
                               std::move(ranks), std::move(names));
           }),
           py::arg("device"), py::arg("groups"), py::arg("ranks"), py::arg("names"))
      .def_property_readonly("device", &DeviceMesh::device)
      .def_property_readonly("shape", &DeviceMesh::shape)
      .def_property_readonly("coordinate", &DeviceMesh::coordinate)
      .def_property_readonly("ranks", &DeviceMesh::ranks)
      .def_property_readonly("names", &DeviceMesh::names)
      .def("group", [](const DeviceMesh& self, int dim) { return self.group(dim).process_group(); })
      .def("dim_named", &DeviceMesh::dim_named)
      .def("slice",
           [](const DeviceMesh& self, const std::vector<int>& dims) { return self.slice(dims); })
      .def("__eq__", &DeviceMesh::operator==, py::is_operator())
      .def("__repr__", [](const DeviceMesh& self) { return to_string(self); });
}

}  // namespace

void bind_dtensor(py::module_& module) {
  bind_mesh(module);

  module.def(
      "set_dtensor_type",
      [](py::type type) {
        dtensor_type = reinterpret_cast<PyTypeObject*>(type.release().ptr());
        dtensor::set_creation_hook(give_python_type);
      },
      "Makes every DTensor from now on an instance of this subclass of torch.Tensor.");

  module.def(
      "dispatch",
      [](std::string name, std::string overload, const py::function& call) {
        dtensor::intercept({std::move(name), std::move(overload)});
        const dtensor::PastDispatchModes past;
        return call();
      },
      "Runs `call`, which calls the named op on DTensors, in the C++ kernel.");

  module.def("device_mesh_of", &device_mesh_of, py::return_value_policy::copy);
  module.def("placements_of", &placements_of);
  module.def(
      "peek_local",
      [](const at::Tensor& tensor) { return dtensor::contents_of(tensor).local.variable_data(); },
      "The local tensor as it is now, with no communication.");
  module.def("distribute_tensor", &distribute_tensor, WithoutGil());
  module.def("from_local", &from_local, WithoutGil());
  module.def("to_local", &to_local, WithoutGil());
  module.def("redistribute", &redistribute, WithoutGil());
  module.def("full_tensor", &full_tensor, WithoutGil());
}

}  // namespace shardwise::bindings
