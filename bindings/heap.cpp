#include <algorithm>
#include <cmath>
#include <memory>
#include <variant>

#include <c10/core/DefaultDtype.h>

#include "arguments.h"
#include "bindings.h"
#include "shardwise/comm/symmetric_heap.h"

namespace shardwise::bindings {
namespace {

using comm::SymmetricHeap;

constexpr const char* kHeapDoc =
    R"(Symmetric tensors for a group on the shardwise backend whose ranks share a host.

`rank` arguments count within the group. A view of a symmetric tensor serves wherever the
tensor does, except in `free`. The heap closes by itself with its group.)";

constexpr const char* kSignalDoc =
    R"(Atomically sets `rank`'s `flag`, one int32 or int64, or with op="add" adds to it.

Whoever waits for the signal also sees all that this rank wrote before it.)";

constexpr const char* kWaitDoc =
    R"(Waits until this rank's `flag` is "eq", "ne", "lt", "le", "gt" or "ge" to `value`.

Returns the flag's value. `timeout` is in seconds, and by default the group's.)";

template <at::Tensor (SymmetricHeap::*kAllocate)(at::IntArrayRef, at::ScalarType)>
at::Tensor allocate(SymmetricHeap& heap,
                    const std::variant<std::int64_t, std::vector<std::int64_t>>& shape,
                    std::optional<at::ScalarType> dtype) {
  const auto sizes = std::visit([](const auto& given) { return at::IntArrayRef(given); }, shape);
  return (heap.*kAllocate)(sizes, dtype.value_or(c10::get_default_dtype_as_scalartype()));
}

std::optional<shm::Duration> timeout_from(const py::object& timeout) {
  constexpr double kForever = 1e9;  // In seconds. An infinity would overflow the clock.
  if (timeout.is_none()) return std::nullopt;
  const auto seconds = converted<double>(
      py::hasattr(timeout, "total_seconds") ? timeout.attr("total_seconds")() : timeout,
      "a timeout in seconds, or a timedelta");
  if (std::isnan(seconds)) throw py::value_error("timeout must be a number of seconds, got nan");
  return std::chrono::round<shm::Duration>(
      std::chrono::duration<double>(std::clamp(seconds, -kForever, kForever)));
}

std::map<std::string, std::size_t> statistics_of(const SymmetricHeap& heap) {
  const shm::Heap::Statistics now = heap.statistics();
  return {{"allocations", now.allocations},
          {"allocated_bytes", now.allocated_bytes},
          {"peak_allocated_bytes", now.peak_allocated_bytes},
          {"reserved_bytes", now.reserved_bytes},
          {"segments", now.segments}};
}

}  // namespace

void bind_heap(py::module_& module) {
  exported_by("shardwise.shmem",
              py::class_<SymmetricHeap>(module, "Heap", py::dynamic_attr(), kHeapDoc))
      .def(py::init([](const py::object& group) {
             return std::make_unique<SymmetricHeap>(group_from(group));
           }),
           py::arg("group") = py::none())
      .def("empty", &allocate<&SymmetricHeap::empty>, py::arg("shape"),
           py::arg("dtype") = py::none(), WithoutGil(),
           "This rank's tensor of a new symmetric one, with any contents. Collective.")
      .def("zeros", &allocate<&SymmetricHeap::zeros>, py::arg("shape"),
           py::arg("dtype") = py::none(), WithoutGil(),
           "The same, and zero on every rank before any goes on. Collective.")
      .def("free", &SymmetricHeap::free, py::arg("t"), WithoutGil(),
           "Lets later tensors use the memory of `t`. Collective.")
      .def("peer", &SymmetricHeap::peer, py::arg("t"), py::arg("rank"), WithoutGil(),
           "The same elements of `rank`'s tensor, in place.")
      .def("put", &SymmetricHeap::put, py::arg("dst"), py::arg("src"), py::arg("rank"),
           WithoutGil(), "Copies `src`, any tensor, to `rank`'s `dst`.")
      .def("get", &SymmetricHeap::get, py::arg("dst"), py::arg("src"), py::arg("rank"),
           WithoutGil(), "Copies `rank`'s `src` to `dst`, any tensor.")
      .def(
          "signal",
          [](const SymmetricHeap& self, const at::Tensor& flag, std::int64_t value, int rank,
             std::string_view op) { self.signal(flag, value, rank, shm::signal_op_named(op)); },
          py::arg("flag"), py::arg("value"), py::arg("rank"), py::arg("op") = "set", WithoutGil(),
          kSignalDoc)
      .def(
          "wait",
          [](const SymmetricHeap& self, const at::Tensor& flag, std::int64_t value,
             std::string_view cmp, const py::object& timeout) {
            const std::optional<shm::Duration> limit = timeout_from(timeout);
            const py::gil_scoped_release without_gil;
            return self.wait(flag, value, shm::comparison_named(cmp), limit);
          },
          py::arg("flag"), py::arg("value"), py::arg("cmp") = "eq", py::arg("timeout") = py::none(),
          kWaitDoc)
      .def("barrier", &SymmetricHeap::barrier, WithoutGil(),
           "Whatever any rank wrote before it, all see after it. Collective.")
      .def("stats", &statistics_of, "Counts of this rank's allocations, bytes and segments.")
      .def("close", &SymmetricHeap::close, WithoutGil(),
           "Communicates nothing. Tensors stay valid memory, which goes with the last of them.")
      .def("__enter__", [](py::object self) { return self; })
      .def("__exit__", [](const py::object& self, const py::args&) { self.attr("close")(); });
}

}  // namespace shardwise::bindings
