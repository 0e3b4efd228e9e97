#include <pybind11/functional.h>

#include "bindings.h"
#include "shardwise/pipeline/executor.h"
#include "shardwise/plan/partition.h"
#include "shardwise/plan/schedules.h"
#include "shardwise/plan/transfers.h"

namespace shardwise::bindings {
namespace {

using namespace pipeline;

using Values = std::vector<std::optional<at::Tensor>>;
using Forward = std::function<Values(int, int, Tensors)>;

void bind_plans(py::module_& module) {
  py::class_<Plan>(module, "PipelinePlan")
      .def(py::init([](const std::vector<std::string>& rows) {
        Plan plan;
        for (const std::string& row : rows) plan.ranks.push_back(parse_program(row));
        check_complete(plan);
        simulate(plan);
        return plan;
      }))
      .def(py::init(
          [](std::string_view name, int ranks, int count, std::optional<int> stages_on_rank) {
            return make_plan(family_named(name), ranks, count, stages_on_rank);
          }))
      .def_property_readonly("microbatches", &Plan::microbatches)
      .def_property_readonly("placement", &Plan::placement)
      .def("with_transfers", &with_queued_transfers)
      .def("rows", [](const Plan& self) {
        std::vector<std::string> rows;
        rows.reserve(self.ranks.size());
        for (const Program& program : self.ranks) rows.push_back(to_string(program));
        return rows;
      });
  module.def("schedule_named", [](std::string_view name) { return name_of(family_named(name)); });
  module.def("stage_placement",
             [](std::string_view name, int ranks, std::optional<int> stages_on_rank) {
               return placement_of(family_named(name), ranks, stages_on_rank);
             });
  module.def("fewest_microbatches", [](std::string_view name, int ranks) {
    return fewest_microbatches(family_named(name), ranks);
  });
  module.def("partition", [](const std::vector<double>& costs, const std::vector<int>& placement) {
    return partition(costs, placement);
  });
}

void bind_simulation(py::module_& module) {
  py::class_<StageCost>(module, "StageCost")
      .def(py::init<double, double, double, double>())
      .def_readonly("forward", &StageCost::forward)
      .def_readonly("input", &StageCost::input)
      .def_readonly("weight", &StageCost::weight);

  py::class_<Simulation>(module, "PipelineSimulation")
      .def(py::init([](const Plan& plan, std::vector<StageCost> stages, double transfer) {
        return simulate(plan, {std::move(stages), transfer});
      }))
      .def_readonly("duration", &Simulation::duration)
      .def_readonly("bubble", &Simulation::bubble)
      .def_readonly("peak_activations", &Simulation::peak_activations)
      .def("draw", &draw)
      .def("timelines", [](const Simulation& self) {
        std::vector<std::vector<std::tuple<std::string, double, double>>> rows;
        for (const Timeline& timeline : self.ranks) {
          auto& row = rows.emplace_back();
          for (const auto& [action, start, stop] : timeline)
            row.emplace_back(to_string(action), start, stop);
        }
        return rows;
      });
}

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

}  // namespace

void bind_pipeline(py::module_& module) {
  bind_plans(module);
  bind_simulation(module);
  py::class_<Executor>(module, "PipelineExecutor")
      .def(py::init<Plan, DeviceMesh>())
      .def("run", &run, py::arg("forward"), py::kw_only(), py::arg("has_backward"),
           py::arg("microbatches"), py::arg("ties"), py::arg("replicas"), py::arg("companions"),
           WithoutGil())
      .def("measured_costs", &Executor::measured_costs, WithoutGil());
}

}  // namespace shardwise::bindings
