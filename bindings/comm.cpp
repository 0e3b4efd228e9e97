#include <utility>

#include <pybind11/functional.h>

#include "arguments.h"
#include "bindings.h"
#include "shardwise/comm/backend.h"
#include "shardwise/comm/exit_on_failure.h"
#include "shardwise/comm/lifecycle.h"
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

  py::class_<comm::ExitOnFailure>(module, "ExitOnFailure",
                                  "Until it is deleted, the loss of a rank ends this process.")
      .def(py::init<Group, std::string>(), py::arg("group"), py::arg("prefix"));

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
      .def(
          "give_up",
          [](const Group& self, const std::string& cause) {
            self.give_up(Failure::of_ranks({self.job_ranks()[self.rank()]}, cause));
          },
          "Makes the other ranks raise that this one has failed, for this cause.")
      .def(
          "pass_on",
          [](const Group& self, std::vector<int> ranks, std::string message) {
            self.give_up({std::move(message), Failure::Kind::kRankFailed, std::move(ranks)});
          },
          "Gives up too, but leaves the blame with the ranks that are lost.")
      .def(
          "loss",
          [](const Group& self) -> std::optional<std::pair<std::vector<int>, std::string>> {
            const std::optional<Failure> loss = comm::loss_in(self);
            return loss ? std::optional(std::pair(loss->ranks, loss->message)) : std::nullopt;
          },
          "The ranks that have died or given up, and a message, if any have.")
      .def("barrier", &Group::barrier, WithoutGil())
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

// Unlike a lifecycle::Registration, this leaves its callback in place when it is dropped.
struct CallbackHandle {
  lifecycle::CallbackId id;
};

constexpr const char* kRegisterDoc =
    R"(Runs `callback()` once, before `group` or the world is torn down, or at interpreter exit.

The newest runs first. If one raises, so does the teardown: the callback and the group stay,
for another try. At exit it is logged instead.)";

CallbackHandle register_callback(const py::object& callback, const py::object& group) {
  if (PyCallable_Check(callback.ptr()) == 0) {
    throw py::type_error(
        formatted("expected a callback that takes no arguments, got {!r}", callback));
  }
  auto function = callback.cast<std::function<void()>>();
  if (group.is_none()) return {lifecycle::on_teardown(std::move(function))};
  const Group members = group_from(group);
  return {lifecycle::on_teardown(std::move(function), &members)};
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
  exported_by("shardwise.lifecycle",
              py::class_<CallbackHandle>(module, "Registration", "What `register` returns."))
      .def(
          "remove", [](const CallbackHandle& self) { lifecycle::cancel(self.id); },
          "Takes the callback back, if it has not run.");
  module.def("register", &register_callback, py::arg("callback"), py::arg("group") = py::none(),
             kRegisterDoc);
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
  bind_trace(module);
}

}  // namespace shardwise::bindings
