#include <utility>

#include <pybind11/functional.h>

#include "bindings.h"
#include "shardwise/comm/backend.h"
#include "shardwise/comm/differentiable.h"
#include "shardwise/comm/lifecycle.h"
#include "shardwise/comm/symmetric_heap.h"
#include "shardwise/comm/trace.h"

namespace shardwise::bindings {
namespace {

using comm::Group;

void bind_backend(py::module_& module) {
  module.def(
      "create_backend",
      [](const c10::intrusive_ptr<c10d::Store>& store, int rank, std::vector<int> job_ranks,
         std::chrono::milliseconds timeout, const comm::BackendFactory& between_hosts,
         const Group* world) -> c10::intrusive_ptr<c10d::Backend> {
        return c10::make_intrusive<comm::Backend>(
            store, shm::Membership{rank, std::move(job_ranks), timeout}, between_hosts,
            world == nullptr ? nullptr : world->backend());
      },
      py::arg("store"), py::arg("rank"), py::arg("job_ranks"), py::arg("timeout"),
      py::arg("between_hosts"), py::arg("world"), WithoutGil(),
      "Joins the other ranks of a group, and returns this rank's c10d backend.");

  py::class_<Group>(module, "Group", "The library's handle on a process group of any backend.")
      .def(py::init<c10::intrusive_ptr<c10d::ProcessGroup>>(), py::arg("process_group"))
      .def(
          "exchange",
          [](const Group& self, const std::string& payload, std::string label) {
            std::vector<std::string> all;
            {
              const py::gil_scoped_release unlocked;
              const comm::ScopedLabel labelled(std::move(label));
              all = self.exchange(payload);
            }
            return std::vector<py::bytes>(all.begin(), all.end());
          },
          py::arg("payload"), py::arg("label"))
      .def(
          "can_read",
          [](const Group& self, int rank) {
            return self.shared_memory(at::kCPU) != nullptr &&
                   self.backend()->communicator().status_table().can_read(rank);
          },
          "Whether this rank may read that one's private memory directly.")
      .def("abandon_calls",
           [](const Group& self) {
             if (self.backend() != nullptr) self.backend()->abandon_calls();
           })
      .def(
          "shut_down_own_backend",
          [](const Group& self) {
            if (self.backend() != nullptr) self.backend()->shutdown();
          },
          WithoutGil());
}

void bind_lifecycle(py::module_& module) {
  using Report = std::function<void(py::object)>;
  const auto reporting = [](const Report& report) -> lifecycle::ErrorHandler {
    if (!report) return {};
    return [&report](const std::exception_ptr& error) {
      const py::gil_scoped_acquire locked;
      report(py::cpp_function([error] { std::rethrow_exception(error); }));
    };
  };
  module.def("on_teardown", &lifecycle::on_teardown, py::arg("callback"), py::arg("group"));
  module.def("cancel_teardown", &lifecycle::cancel, py::arg("id"));
  module.def(
      "release",
      [=](const Group& group, const Report& report) {
        lifecycle::release(group, reporting(report));
      },
      py::arg("group"), py::arg("report"), WithoutGil(),
      "With `report`, a callback that fails is passed to it as a function that raises again.");
  module.def(
      "release_world",
      [=](const std::vector<Group>& groups, const Report& report) {
        lifecycle::release_world(groups, reporting(report));
      },
      py::arg("groups"), py::arg("report"), WithoutGil());
}

void bind_differentiable(py::module_& module) {
  module.def("all_gather", &collectives::all_gather, WithoutGil());
  module.def(
      "all_reduce",
      [](const at::Tensor& tensor, const Group& group, std::string_view op) {
        return collectives::all_reduce(tensor, group, reduction_named(op));
      },
      WithoutGil());
  module.def(
      "reduce_scatter",
      [](const at::Tensor& tensor, std::int64_t dim, const Group& group, std::string_view op) {
        return collectives::reduce_scatter(tensor, dim, group, reduction_named(op));
      },
      WithoutGil());
  module.def("all_to_all", &collectives::all_to_all, WithoutGil());
  module.def("all_to_all_single", &collectives::all_to_all_single, WithoutGil());
  py::class_<collectives::AsyncAllToAll>(module, "AsyncAllToAll", "An all-to-all in flight.")
      .def(py::init([](const at::Tensor& tensor, Group::Splits output_splits,
                       Group::Splits input_splits, const Group& group) {
        const py::gil_scoped_release unlocked;
        return collectives::AsyncAllToAll(tensor, std::move(output_splits), std::move(input_splits),
                                          group);
      }))
      .def("wait", &collectives::AsyncAllToAll::wait, WithoutGil(), "Returns the rows that came.");
}

void bind_heap(py::module_& module) {
  using Heap = comm::SymmetricHeap;
  py::class_<Heap>(module, "Heap")
      .def(py::init<Group>())
      .def("empty", &Heap::empty, WithoutGil())
      .def("zeros", &Heap::zeros, WithoutGil())
      .def("free", &Heap::free, WithoutGil())
      .def("barrier", &Heap::barrier, WithoutGil())
      .def("peer", &Heap::peer, WithoutGil())
      .def("put", &Heap::put, WithoutGil())
      .def("get", &Heap::get, WithoutGil())
      .def(
          "signal",
          [](const Heap& self, const at::Tensor& flag, std::int64_t value, int rank,
             std::string_view op) { self.signal(flag, value, rank, shm::signal_op_named(op)); },
          WithoutGil())
      .def(
          "wait",
          [](const Heap& self, const at::Tensor& flag, std::int64_t value, std::string_view cmp,
             std::optional<shm::Duration> timeout) {
            return self.wait(flag, value, shm::comparison_named(cmp), timeout);
          },
          WithoutGil())
      .def("stats",
           [](const Heap& self) {
             const shm::Heap::Statistics now = self.statistics();
             return std::map<std::string, std::size_t>{
                 {"allocations", now.allocations},
                 {"allocated_bytes", now.allocated_bytes},
                 {"peak_allocated_bytes", now.peak_allocated_bytes},
                 {"reserved_bytes", now.reserved_bytes},
                 {"segments", now.segments}};
           })
      .def("close", &Heap::close, WithoutGil());
}

void bind_trace(py::module_& module) {
  using trace::Event;
  py::class_<Event>(module, "CollectiveEvent", "One collective, as this rank saw it.")
      .def_readonly("name", &Event::name)
      .def_readonly("inputs", &Event::inputs)
      .def_readonly("outputs", &Event::outputs)
      .def_readonly("bytes", &Event::bytes)
      .def_property_readonly("dtype", [](const Event& self) { return self.dtype; })
      .def_readonly("ranks", &Event::ranks)
      .def_readonly("start", &Event::start)
      .def_readonly("seconds", &Event::seconds)
      .def_readonly("phase", &Event::phase)
      .def_readonly("module", &Event::module)
      .def_readonly("label", &Event::label)
      .def("__repr__", [](const Event& self) {
        return c10::str("CollectiveEvent(name='", self.name, "', bytes=", self.bytes, ", phase='",
                        self.phase, "', module='", self.module, "')");
      });
  // The event is passed by value, so that Python gets a copy that it may keep.
  module.def("add_observer", [](std::function<void(Event)> observer) {
    return trace::add_observer(std::move(observer));
  });
  module.def("remove_observer", &trace::remove_observer);
  module.def("enter_module", &comm::enter_module);
  module.def("set_optimizing", &comm::set_optimizing);
}

}  // namespace

void bind_comm(py::module_& module) {
  bind_backend(module);
  bind_lifecycle(module);
  bind_differentiable(module);
  bind_heap(module);
  bind_trace(module);
}

}  // namespace shardwise::bindings
