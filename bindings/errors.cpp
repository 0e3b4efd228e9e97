#include "shardwise/shm/errors.h"

#include <unistd.h>

#include <utility>

#include <torch/csrc/Exceptions.h>

#include "bindings.h"
#include "shardwise/shm/watchdog.h"

namespace shardwise::bindings {
namespace {

// The one kind of exception that chooses its Python type on every way out of torch, and that can be
// made and kept without Python's lock.
class PythonFailure final : public torch::PyTorchError {
 public:
  explicit PythonFailure(Failure failure) : failure_(std::move(failure)) { msg = failure_.message; }

  // The module keeps each of these types alive.
  PyObject* python_type() override {
    const auto errors = py::module_::import("shardwise.errors");
    switch (failure_.kind) {
      case Failure::Kind::kMismatch:
        return errors.attr("CollectiveMismatchError").ptr();
      case Failure::Kind::kRankFailed:
        return errors.attr("_rank_failed_type")(*py::cast(failure_.ranks)).ptr();
      case Failure::Kind::kPooledWrite:
        return errors.attr("PooledWriteError").ptr();
      default:
        return errors.attr("Error").ptr();
    }
  }

 private:
  Failure failure_;
};

// Python runs its signal handlers on the main thread, between bytecodes or when asked to.
void run_signal_handlers() {
  if (gettid() != getpid() || Py_IsInitialized() == 0) return;
  const py::gil_scoped_acquire locked;
  if (PyErr_CheckSignals() != 0) throw py::error_already_set();
}

}  // namespace

void bind_errors(py::module_& /*module*/) {
  set_thrower([](const Failure& failure) { throw PythonFailure(failure); });
  shm::set_interrupt_check(run_signal_handlers);
}

}  // namespace shardwise::bindings
