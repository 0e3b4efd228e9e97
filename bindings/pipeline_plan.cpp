#include <algorithm>
#include <array>
#include <tuple>
#include <utility>

#include "arguments.h"
#include "bindings.h"
#include "shardwise/plan/microbatch_sizes.h"
#include "shardwise/plan/schedules.h"
#include "shardwise/plan/simulation.h"
#include "shardwise/plan/stage_ranges.h"
#include "shardwise/plan/transfers.h"

namespace shardwise::bindings {
namespace {

using pipeline::family_named;
using pipeline::Plan;
using pipeline::Simulation;

constexpr const char* kPlanDoc =
    R"(A list of actions for each rank, such as `["0F0 0F1 0B0 0B1", "1F0 1B0 1F1 1B1"]`.

An action is a stage, a letter and a microbatch. F is forward and B is backward, which may be
split into I for the inputs' gradients and W for the weights'.

Raises:
    ValueError: If an action is missing or the plan would deadlock.)";

constexpr const char* kSimulateDoc =
    R"(Runs the plan on paper. Each cost is that of one microbatch in one stage.

A cost is one number for all stages, or a list with one for each.

Args:
    transfer: The delay from one rank to another.
    activations: What a microbatch keeps from its forward until its backward is over.)";

constexpr const char* kSimulationDoc =
    R"(What `Plan.simulate` returns. Printing it draws a row for each rank.

Attributes:
    duration: Of the step, in the units of the costs.
    bubble: The share of all ranks' time in which they are idle.
    peak_activations: For each rank.
    timelines: For each rank, its actions with their starts and stops.)";

// `actions` is a text with a line for each rank, or has a text or a list of actions for each.
Plan parse_plan(const py::object& actions) {
  const bool is_text = py::isinstance<py::str>(actions);
  Plan plan;
  for (const py::handle row : is_text ? actions.attr("strip")().attr("splitlines")() : actions) {
    const py::str text =
        py::isinstance<py::str>(row) ? py::str(row) : py::str(py::str(" ").attr("join")(row));
    plan.ranks.push_back(pipeline::parse_program(std::string(text)));
  }
  check_complete(plan);
  simulate(plan);  // This throws if the plan would deadlock.
  return plan;
}

py::list rows_of(const Plan& plan) {
  py::list rows;
  for (const pipeline::Program& program : plan.ranks) rows.append(pipeline::to_string(program));
  return rows;
}

py::object text_of(const Plan& plan) { return py::str("\n").attr("join")(rows_of(plan)); }

py::list actions_of(const Plan& plan, bool transfers) {
  py::list actions;
  for (const py::handle row : rows_of(transfers ? with_queued_transfers(plan) : plan)) {
    actions.append(row.attr("split")());
  }
  return actions;
}

// A subclass gets an instance of its own, whatever its constructor takes.
py::object named_plan(const py::type& type, std::string_view name, int ranks, int microbatches,
                      std::optional<int> stages_per_rank) {
  const Plan plan = make_plan(family_named(name), ranks, microbatches, stages_per_rank);
  py::object instance = type.attr("__new__")(type);
  py::type::of<Plan>().attr("__init__")(instance, rows_of(plan));
  return instance;
}

std::vector<double> cost_by_stage(const py::object& cost, std::size_t stages) {
  const auto costs = py::isinstance<py::iterable>(cost)
                         ? converted<std::vector<double>>(py::list(cost), "a cost for each stage")
                         : std::vector(stages, converted<double>(cost, "a number as a cost"));
  if (costs.size() != stages) {
    throw py::value_error(
        formatted("the plan has {} stages, but a cost is given for {}", stages, costs.size()));
  }
  return costs;
}

Simulation simulate_plan(const Plan& plan, const py::object& forward, const py::object& input,
                         const py::object& weight, double transfer, const py::object& activations) {
  const std::size_t stages = plan.stages();
  const std::array columns{cost_by_stage(forward, stages), cost_by_stage(input, stages),
                           cost_by_stage(weight, stages), cost_by_stage(activations, stages)};
  pipeline::Costs costs{.transfer = transfer};
  for (std::size_t i = 0; i < stages; ++i) {
    costs.stages.push_back({columns[0][i], columns[1][i], columns[2][i], columns[3][i]});
  }
  return simulate(plan, costs);
}

auto timelines_of(const Simulation& simulation) {
  std::vector<std::vector<std::tuple<std::string, double, double>>> rows;
  for (const pipeline::Timeline& timeline : simulation.ranks) {
    auto& row = rows.emplace_back();
    for (const auto& [action, start, stop] : timeline) {
      row.emplace_back(pipeline::to_string(action), start, stop);
    }
  }
  return rows;
}

void bind_simulation(py::module_& module) {
  exported_by("shardwise.pipeline",
              py::class_<Simulation>(module, "Simulation", py::dynamic_attr(), kSimulationDoc))
      .def_readonly("duration", &Simulation::duration)
      .def_readonly("bubble", &Simulation::bubble)
      .def_readonly("peak_activations", &Simulation::peak_activations)
      .def_property_readonly("timelines", &timelines_of)
      .def("draw", &pipeline::draw, py::arg("width") = 100)
      .def(
          "plot",
          [](const Simulation& self, const py::object& path) {
            py::module_::import("shardwise._pipeline.plot")
                .attr("plot_timelines")(timelines_of(self), path);
          },
          py::arg("path"), "Draws the timelines as PNG, SVG or PDF.")
      .def("__copy__", [](const Simulation& self) { return self; })
      .def("__str__", [](const Simulation& self) { return draw(self); })
      .def("__repr__", [](const Simulation& self) {
        return formatted("Simulation(duration={:g}, bubble={:.3f})", self.duration, self.bubble);
      });
}

void bind_plan(py::module_& module) {
  auto type = exported_by("shardwise.pipeline",
                          py::class_<Plan>(module, "Plan", py::dynamic_attr(), kPlanDoc));
  type.def(py::init(&parse_plan), py::arg("actions"))
      .def_property_readonly("microbatches", &Plan::microbatches)
      .def_property_readonly("placement", &Plan::placement, "The rank of each stage.")
      .def("actions", &actions_of, py::kw_only(), py::arg("transfers") = false,
           "For each rank. With `transfers`, also the sends and receives that a CPU rank adds.")
      .def("simulate", &simulate_plan, py::arg("forward") = 1, py::arg("backward_input") = 1,
           py::arg("backward_weight") = 1, py::kw_only(), py::arg("transfer") = 0,
           py::arg("activations") = 1, kSimulateDoc)
      .def(
          "__eq__", [](const Plan& self, const Plan& other) { return self == other; },
          py::is_operator())
      .def("__hash__", [](const Plan& self) { return py::hash(text_of(self)); })
      .def("__str__", &text_of)
      .def("__repr__", [](const Plan& self) { return formatted("Plan({})", rows_of(self)); })
      .def(py::pickle(
          [](const py::object& self) {
            return py::make_tuple(rows_of(self.cast<const Plan&>()), self.attr("__dict__"));
          },
          [](const py::tuple& state) {
            return std::pair(parse_plan(state[0]), py::dict(state[1].attr("copy")()));
          }));
  const py::cpp_function named(
      &named_plan, py::name("named"), py::arg("cls"), py::arg("name"), py::arg("ranks"),
      py::arg("microbatches"), py::kw_only(), py::arg("stages_per_rank") = py::none(),
      "One of gpipe, 1f1b, zbv and interleaved, which has two stages a rank by default.");
  type.attr("named") = py::module_::import("builtins").attr("classmethod")(named);
}

}  // namespace

void bind_pipeline_plan(py::module_& module) {
  bind_simulation(module);
  bind_plan(module);
  module.def("schedule_named", [](std::string_view name) { return name_of(family_named(name)); });
  module.def("stage_placement",
             [](std::string_view name, int ranks, std::optional<int> stages_on_rank) {
               return placement_of(family_named(name), ranks, stages_on_rank);
             });
  module.def("fewest_microbatches", [](std::string_view name, int ranks) {
    return fewest_microbatches(family_named(name), ranks);
  });
  module.def("stage_ranges", [](const std::vector<double>& costs, const std::vector<int>& placement,
                                const std::optional<Shape>& boundaries) {
    py::list ranges;
    for (const auto& [start, stop] : pipeline::stage_ranges(costs, placement, boundaries)) {
      ranges.append(py::module_::import("builtins").attr("range")(start, stop));
    }
    return ranges;
  });
  module.def("microbatch_sizes", [](const std::vector<pipeline::WholeInput>& tensors,
                                    const std::vector<pipeline::SplitInput>& lists, int most) {
    return pipeline::microbatch_sizes(tensors, lists, most);
  });
}

}  // namespace shardwise::bindings
