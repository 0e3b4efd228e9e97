#include "bindings.h"
#include "shardwise/moe/balancing.h"
#include "shardwise/moe/experts.h"
#include "shardwise/moe/profile.h"

namespace shardwise::bindings {

void bind_moe(py::module_& module) {
  using moe::Experts;
  using Maybe = std::optional<at::Tensor>;

  py::class_<Experts::Settings>(module, "ExpertSettings")
      .def_readwrite("replicas", &Experts::Settings::replicas)
      .def_readwrite("gradient_divisor", &Experts::Settings::gradient_divisor)
      .def_readwrite("may_pool", &Experts::Settings::may_pool);

  py::class_<Experts>(module, "Experts")
      .def(py::init([](std::int64_t hidden, std::int64_t intermediate, std::int64_t experts,
                       const DeviceMesh& expert_mesh, const std::string& name) {
        return std::make_unique<Experts>(moe::Sizes{experts, hidden, intermediate}, expert_mesh,
                                         name);
      }))
      .def("__deepcopy__",
           [](const Experts& self, const py::dict&) { return std::make_unique<Experts>(self); })
      .def_readonly("settings", &Experts::settings)
      .def(
          "forward",
          [](Experts& self, const Maybe& tokens, const Maybe& choices, const Maybe& scales,
             const Maybe& gate_up, const Maybe& down) {
            const at::Tensor none;
            return self.forward({tokens.value_or(none), choices.value_or(none),
                                 scales.value_or(none), gate_up.value_or(none),
                                 down.value_or(none)});
          },
          WithoutGil());

  module.def(
      "balancing_loss",
      [](const std::vector<at::Tensor>& router_logits, std::int64_t top_k, const Maybe& mask,
         const std::vector<comm::Group>& groups) {
        return moe::balancing_loss(router_logits, top_k, mask, groups);
      },
      WithoutGil());

  using moe::profile::Activity;
  using moe::profile::Span;
  py::enum_<Activity>(module, "TaskActivity")
      .value("waiting", Activity::kWaiting)
      .value("moving", Activity::kMoving)
      .value("computing", Activity::kComputing);
  py::class_<Span>(module, "TaskSpan")
      .def_readonly("name", &Span::name)
      .def_readonly("activity", &Span::activity)
      .def_readonly("worker", &Span::worker)
      .def_readonly("pass_name", &Span::pass)
      .def_readonly("expert", &Span::expert)
      .def_readonly("rows", &Span::rows)
      .def_readonly("start", &Span::start)
      .def_readonly("seconds", &Span::seconds);
  module.def("start_task_profile", &moe::profile::start);
  module.def("stop_task_profile", &moe::profile::stop);
}

}  // namespace shardwise::bindings
