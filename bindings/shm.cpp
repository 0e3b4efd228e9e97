#include <unistd.h>

#include <torch/csrc/Exceptions.h>

#include "bindings.h"
#include "shardwise/shm/errors.h"
#include "shardwise/shm/watch.h"

namespace shardwise::bindings {
namespace {

// The one kind of exception that chooses its Python type on every way out of torch, and that can be
// made and kept without Python's lock.
class PythonFailure final : public torch::PyTorchError {
 public:
  explicit PythonFailure(const Failure& failure) : kind_(failure.kind) { msg = failure.message; }

  PyObject* python_type() override {
    const char* name = "Error";
    if (kind_ == Failure::Kind::kMismatch) name = "CollectiveMismatchError";
    if (kind_ == Failure::Kind::kRankFailed) name = "RankFailedError";
    return py::module_::import("shardwise.errors").attr(name).ptr();  // The module keeps it alive.
  }

 private:
  Failure::Kind kind_;
};

// Python runs its signal handlers on the main thread, between bytecodes or when asked to.
void run_signal_handlers() {
  if (gettid() != getpid() || Py_IsInitialized() == 0) return;
  const py::gil_scoped_acquire locked;
  if (PyErr_CheckSignals() != 0) throw py::error_already_set();
}

}  // namespace

void bind_shm(py::module_& /*module*/) {
  set_thrower([](const Failure& failure) { throw PythonFailure(failure); });
  shm::set_interrupt_check(run_signal_handlers);
}

}  // namespace shardwise::bindings
