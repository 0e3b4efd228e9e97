#include <memory>
#include <tuple>
#include <utility>

#include "arguments.h"
#include "bindings.h"
#include "shardwise/comm/consistency.h"
#include "shardwise/dtensor/comparison.h"
#include "shardwise/fsdp/unit.h"

namespace shardwise::bindings {
namespace {

using fsdp::Parameter;
using fsdp::Unit;

// An entry of a module's `_parameters`. Autograd's threads use it, and may be the last to hold it.
class Entry {
 public:
  Entry(py::dict table, std::string key) : table_(std::move(table)), key_(std::move(key)) {}
  Entry(const Entry&) = delete;
  Entry& operator=(const Entry&) = delete;

  ~Entry() {
    PyObject* table = table_.release().ptr();
    if (Py_IsInitialized() == 0) return;
    const PyGILState_STATE state = PyGILState_Ensure();
    Py_DECREF(table);
    PyGILState_Release(state);
  }

  at::Tensor get() const {
    const py::gil_scoped_acquire gil;
    TORCH_CHECK_VALUE(table_.contains(key_) && !table_[key_.c_str()].is_none(), "parameter '", key_,
                      "' was removed after fully_shard; change the model before sharding it");
    return table_[key_.c_str()].cast<at::Tensor>();
  }

  void set(const at::Tensor& tensor) const {
    const py::gil_scoped_acquire gil;
    const py::object value = py::cast(tensor);
    value.attr("_is_param") = true;  // What isinstance(value, nn.Parameter) reads on a subclass.
    table_[key_.c_str()] = value;
  }

 private:
  py::dict table_;
  std::string key_;
};

using SlotArguments = std::tuple<py::dict, std::string, std::shared_ptr<Parameter>>;

std::shared_ptr<Unit> make_unit(std::string name, const std::vector<SlotArguments>& entries,
                                const DeviceMesh& mesh, const fsdp::Options& options,
                                std::vector<std::shared_ptr<Unit>> nested, int members) {
  std::vector<fsdp::Slot> slots;
  for (const auto& [table, key, parameter] : entries) {
    const auto entry = std::make_shared<Entry>(table, key);
    slots.push_back({parameter, [entry] { return entry->get(); },
                     [entry](const at::Tensor& tensor) { entry->set(tensor); }});
  }
  const py::gil_scoped_release without_gil;
  return std::make_shared<Unit>(std::move(name), std::move(slots), mesh, options, std::move(nested),
                                members);
}

}  // namespace

void bind_fsdp(py::module_& module) {
  module.def(
      "find_differences",
      [](const DeviceMesh& submesh, const comm::NamedTensors& tensors, bool allow_rounding,
         const std::vector<DeviceMesh>& apart) {
        const comm::ScopedLabel label("a check of the first steps");
        return dtensor::find_differences(submesh, tensors, allow_rounding, apart);
      },
      WithoutGil());
  module.def("may_have_replicas", &dtensor::may_have_replicas);
  module.def("is_refused_write", &dtensor::is_refused_write);
  module.def(
      "take_first_ranks_values",
      [](const DeviceMesh& mesh, const comm::NamedTensors& tensors) {
        fsdp::take_first_ranks_values(mesh, dtensor::labelled_shards(tensors));
      },
      WithoutGil());

  py::class_<fsdp::Options>(module, "FsdpOptions")
      .def(py::init([](const py::object& policy, bool reshard_after_forward,
                       std::optional<bool> pooled) {
             const auto dtype_of = [&](const char* name) {
               return converted<std::optional<at::ScalarType>>(
                   policy.attr(name), "a torch.dtype or None in mp_policy");
             };
             return fsdp::Options{reshard_after_forward,
                                  {dtype_of("param_dtype"), dtype_of("reduce_dtype")},
                                  pooled};
           }),
           py::arg("mp_policy"), py::arg("reshard_after_forward"), py::arg("pooled"));

  py::class_<Parameter, std::shared_ptr<Parameter>>(module, "FsdpParameter")
      .def(py::init<const at::Tensor&, DeviceMesh, bool>(), py::arg("weight"), py::arg("mesh"),
           py::arg("offload_to_cpu"))
      .def("for_copy", &Parameter::for_copy)
      .def_readwrite("allows_writable_pointers", &Parameter::allows_writable_pointers)
      .def_readwrite("keeps_dtype", &Parameter::keeps_dtype)
      .def_property_readonly("tensor", [](const Parameter& self) { return self.tensor(); });

  py::class_<Unit, std::shared_ptr<Unit>>(module, "FsdpUnit")
      .def(py::init(&make_unit), py::arg("name"), py::arg("slots"), py::arg("mesh"),
           py::arg("options"), py::arg("nested"), py::arg("members"))
      .def("enter", &Unit::enter, WithoutGil())
      .def(
          "leave",
          [](Unit& self, const std::vector<at::Tensor>& outputs, int member) {
            self.leave(outputs, member);
          },
          WithoutGil())
      .def("unshard", &Unit::unshard, WithoutGil())
      .def("reshard", &Unit::reshard, WithoutGil())
      .def(
          "refresh", [](Unit& self) { self.weights().refresh(); }, WithoutGil())
      .def_property("name", &Unit::name, &Unit::rename)
      .def_property_readonly("is_pooled", [](Unit& self) { return self.weights().is_pooled(); })
      .def_property_readonly("is_unsharded",
                             [](Unit& self) { return self.weights().is_installed(); })
      .def_property_readonly("owes_reduction",
                             [](Unit& self) { return self.gradients().owes_reduction(); })
      .def_readwrite("reshard_after_forward", &Unit::reshard_after_forward)
      .def("set_gradient_sync", [](Unit& self, bool sync) { self.gradients().sync = sync; })
      .def_property(
          "gradient_divisor", [](Unit& self) { return self.gradients().divisor; },
          [](Unit& self, double divisor) { self.gradients().divisor = divisor; });
}

}  // namespace shardwise::bindings
