#include <pybind11/functional.h>

#include "bindings.h"
#include "shardwise/debug/simulated_ranks.h"
#include "shardwise/plan/placement_trials.h"

namespace shardwise::bindings {

void bind_debug(py::module_& module) {
  module.def("placement_trials", [](const std::vector<at::Tensor>& tensors,
                                    const std::function<std::size_t(std::size_t)>& draw) {
    std::vector<TrialOperand> operands;
    operands.reserve(tensors.size());
    for (const at::Tensor& tensor : tensors) {
      operands.push_back({tensor.dim(), tensor.is_floating_point()});
    }
    return placement_trials(operands, draw);
  });
  module.def("join_threads", &debug::join_threads, WithoutGil());
  module.def("distribute_unevenly", &debug::distribute_unevenly, WithoutGil());
}

}  // namespace shardwise::bindings
