#include <utility>

#include "bindings.h"
#include "shardwise/comm/backend.h"

namespace shardwise::bindings {

void bind_comm(py::module_& module) {
  module.def(
      "create_backend",
      [](const c10::intrusive_ptr<c10d::Store>& store, int rank, std::vector<int> job_ranks,
         std::chrono::milliseconds timeout) -> c10::intrusive_ptr<c10d::Backend> {
        return c10::make_intrusive<comm::Backend>(
            *store, shm::Membership{rank, std::move(job_ranks), timeout});
      },
      py::arg("store"), py::arg("rank"), py::arg("job_ranks"), py::arg("timeout"), WithoutGil(),
      "Joins the other ranks of a group, and returns this rank's c10d backend.");

  module.def("wait_for_background_calls", &comm::Sequencer::wait_for_all, WithoutGil(),
             "Returns when no asynchronous collective is in flight in this process.");
}

}  // namespace shardwise::bindings
