#include <pybind11/functional.h>

#include "bindings.h"
#include "shardwise/pipeline/executor.h"

namespace shardwise::bindings {
namespace {

using namespace pipeline;

using Values = std::vector<std::optional<at::Tensor>>;
using Forward = std::function<Values(int, int, Tensors)>;

at::Tensor run(Executor& executor, const Forward& forward, bool has_backward, int microbatches,
               const std::vector<std::pair<at::Tensor, std::vector<int>>>& ties,
               std::vector<comm::Group> replicas, std::vector<comm::Group> companions) {
  Step step{.has_backward = has_backward,
            .microbatches = microbatches,
            .replicas = std::move(replicas),
            .companions = std::move(companions)};
  step.forward = [&](int stage, int microbatch, Tensors inputs) {
    Tensors outputs;
    for (const auto& value : forward(stage, microbatch, std::move(inputs)))
      outputs.push_back(value.value_or(at::Tensor()));
    return outputs;
  };
  for (const auto& [parameter, ranks] : ties) step.ties.push_back({parameter, ranks});
  return executor.run(step);
}

// The names are those of the arguments of Plan.simulate.
py::dict measured_costs_by_name(Executor& executor) {
  std::vector<double> forward;
  std::vector<double> input;
  std::vector<double> weight;
  {
    const py::gil_scoped_release without_gil;
    for (const StageCost& cost : executor.measured_costs()) {
      forward.push_back(cost.forward);
      input.push_back(cost.input);
      weight.push_back(cost.weight);
    }
  }
  return py::dict(py::arg("forward") = forward, py::arg("backward_input") = input,
                  py::arg("backward_weight") = weight);
}

}  // namespace

void bind_pipeline(py::module_& module) {
  py::class_<Executor>(module, "PipelineExecutor")
      .def(py::init<Plan, DeviceMesh>())
      .def("run", &run, py::arg("forward"), py::kw_only(), py::arg("has_backward"),
           py::arg("microbatches"), py::arg("ties"), py::arg("replicas"), py::arg("companions"),
           WithoutGil())
      .def("measured_costs", &measured_costs_by_name);
}

}  // namespace shardwise::bindings
