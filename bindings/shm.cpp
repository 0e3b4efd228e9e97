#include <utility>

#include "bindings.h"
#include "shardwise/shm/errors.h"

namespace shardwise::bindings {
namespace {

// The one kind of foreign exception that every way out of torch lets choose its Python type.
class PythonFailure final : public py::builtin_exception {
 public:
  explicit PythonFailure(const Failure& failure)
      : builtin_exception(failure.message), kind_(failure.kind), ranks_(failure.ranks) {}

  void set_error() const override {
    const py::gil_scoped_acquire gil;
    const py::module_ errors = py::module_::import("shardwise.errors");
    const py::object error = kind_ == Failure::Kind::kRankFailed
                                 ? errors.attr("RankFailedError")(what(), ranks_)
                             : kind_ == Failure::Kind::kMismatch
                                 ? errors.attr("CollectiveMismatchError")(what())
                                 : errors.attr("Error")(what());
    py::set_error(py::type::of(error), error);
  }

 private:
  Failure::Kind kind_;
  std::vector<int> ranks_;
};

}  // namespace

void bind_shm(py::module_& /*module*/) {
  set_thrower([](const Failure& failure) { throw PythonFailure(failure); });
}

}  // namespace shardwise::bindings
