#include <vector>

#include "bindings.h"
#include "shardwise/optim/adamw.h"
#include "shardwise/optim/clip.h"

namespace shardwise::bindings {
namespace {

using optim::AdamWState;

// The Python optimizer keeps its state in dicts, where torch's state_dict finds it.
AdamWState load_state(const py::dict& state, const at::Tensor& parameter, bool amsgrad) {
  if (state.empty()) {
    const AdamWState initial = AdamWState::initial(parameter, amsgrad);
    state["step"] = initial.step;
    state["exp_avg"] = initial.exp_avg;
    state["exp_avg_sq"] = initial.exp_avg_sq;
    if (amsgrad) state["max_exp_avg_sq"] = initial.max_exp_avg_sq;
  }
  const auto field = [&](const char* name) { return state[name].cast<at::Tensor>(); };
  return {field("step"), field("exp_avg"), field("exp_avg_sq"),
          state.contains("max_exp_avg_sq") ? field("max_exp_avg_sq") : at::Tensor()};
}

}  // namespace

void bind_optim(py::module_& module) {
  module.def(
      "adamw_step",
      [](const std::vector<at::Tensor>& parameters, const std::vector<py::dict>& dicts, double lr,
         double beta1, double beta2, double eps, double weight_decay, bool amsgrad, bool maximize) {
        std::vector<AdamWState> states;
        states.reserve(dicts.size());
        for (std::size_t i = 0; i < dicts.size(); ++i) {
          states.push_back(load_state(dicts[i], parameters.at(i), amsgrad));
        }
        const py::gil_scoped_release without_gil;
        optim::adamw_step(parameters, states,
                          {lr, beta1, beta2, eps, weight_decay, amsgrad, maximize});
      },
      py::arg("parameters"), py::arg("states"), py::kw_only(), py::arg("lr"), py::arg("beta1"),
      py::arg("beta2"), py::arg("eps"), py::arg("weight_decay"), py::arg("amsgrad"),
      py::arg("maximize"), "One AdamW update. An empty state dict is filled in first.");

  module.def(
      "clip_grad_norm_",
      [](const std::vector<at::Tensor>& parameters, double max_norm, double norm_type,
         bool error_if_nonfinite) {
        return clip_grad_norm_(parameters, max_norm, norm_type, error_if_nonfinite);
      },
      WithoutGil());
}

}  // namespace shardwise::bindings
