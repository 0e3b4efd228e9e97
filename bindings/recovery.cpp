#include <optional>
#include <string>
#include <vector>

#include "bindings.h"
#include "shardwise/checkpoint/kept_tensors.h"
#include "shardwise/dtensor/pool.h"
#include "shardwise/plan/stragglers.h"
#include "shardwise/recovery/ledger.h"
#include "shardwise/shm/waiting_time.h"

namespace shardwise::bindings {

void bind_recovery(py::module_& module) {
  using recovery::Arena;
  using recovery::Journal;
  using recovery::Ledger;
  using Tensors = std::vector<at::Tensor>;

  py::class_<Arena>(module, "Arena")
      .def(py::init<std::vector<int>, int, bool>())
      .def("check_room_for", &Arena::check_room_for)
      .def(
          "keep",
          [](Arena& self, const Tensors& tensors, const std::vector<bool>& has_values) {
            checkpoint::keep_in(self, tensors, has_values);
          },
          py::arg("tensors"), py::arg("has_values"))
      .def("with_pools", [](Arena& self, const py::function& materialise) {
        const dtensor::PoolsInArena scope(self);
        materialise();
      });

  py::class_<Journal>(module, "Journal")
      .def(py::init([](Arena& arena, const Tensors& tensors) {
        return checkpoint::journal_for(arena, tensors);
      }))
      .def("seal", &checkpoint::seal, WithoutGil())
      .def("is_intact", &checkpoint::is_intact, WithoutGil())
      .def("begin", &Journal::begin)
      .def("latest_step", &Journal::latest_step);

  py::class_<Ledger>(module, "Ledger")
      .def(py::init<int>())
      .def("append", [](Ledger& self, const py::bytes& record) { self.append(record); })
      .def("newest",
           [](const Ledger& self) -> std::optional<py::bytes> {
             const std::optional<std::string> record = self.newest();
             return record ? std::optional<py::bytes>(*record) : std::nullopt;
           })
      .def_static("agree", [](const std::vector<int>& files) { return Ledger::agree(files); });

  module.def("seconds_waited",
             [] { return std::chrono::duration<double>(shm::Waiting::total()).count(); });
  py::class_<plan::Straggler>(module, "Straggler")
      .def_readonly("rank", &plan::Straggler::rank)
      .def_readonly("slowdown", &plan::Straggler::slowdown)
      .def_readonly("steps", &plan::Straggler::steps);
  py::class_<plan::StragglerDetector>(module, "StragglerDetector")
      .def(py::init<>())
      .def("observe", &plan::StragglerDetector::observe);
}

}  // namespace shardwise::bindings
