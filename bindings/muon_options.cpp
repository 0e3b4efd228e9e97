#include <algorithm>
#include <array>
#include <string_view>
#include <utility>

#include "arguments.h"
#include "bindings.h"
#include "shardwise/optim/muon.h"

namespace shardwise::bindings {
namespace {

using optim::MuonOptions;
using Steps = decltype(optim::NewtonSchulz::steps);

constexpr int kDefaultSteps = 5;
constexpr auto kScalings = std::to_array<std::pair<const char*, MuonOptions::Scaling>>({
    {"original", MuonOptions::Scaling::kOriginal},
    {"match_rms_adamw", MuonOptions::Scaling::kMatchRmsAdamW},
    {"spectral_unclamped", MuonOptions::Scaling::kSpectralUnclamped},
});

template <class... Values>
void require(bool condition, const char* format, const Values&... values) {
  if (!condition) throw py::value_error(formatted(format, values...));
}

// Whether `value` is a sequence that is not empty, and whose items all pass `test`.
template <class Test>
bool is_sequence_of(const py::handle& value, const Test& test) {
  return py::isinstance(value, py::module_::import("collections.abc").attr("Sequence")) &&
         py::len(value) > 0 && std::all_of(value.begin(), value.end(), test);
}

bool is_int(const py::handle& value) { return py::isinstance<py::int_>(value); }

bool is_triple(const py::handle& value) {
  const py::object real = py::module_::import("numbers").attr("Real");
  return is_sequence_of(value, [&](const py::handle& one) { return py::isinstance(one, real); }) &&
         py::len(value) == 3;
}

double amount_in(const py::dict& group, const char* key) {
  const double amount = py::float_(group[key]);
  require(amount >= 0, "{} must not be negative, got {}", key, amount);
  return amount;
}

MuonOptions::Scaling scaling_from(const py::object& name) {
  if (name.is_none()) return MuonOptions::Scaling::kOriginal;
  py::list names;
  for (const auto& [known, scaling] : kScalings) {
    if (name.equal(py::str(known))) return scaling;
    names.append(known);
  }
  throw py::value_error(formatted("adjust_lr_fn must be None or one of {}, got {!r}", names, name));
}

// fp16 cannot hold small gradients, nor the default eps.
at::ScalarType iteration_dtype_from(const py::object& dtype) {
  require(py::make_tuple(at::kBFloat16, at::kFloat, at::kDouble).contains(dtype),
          "ns_dtype must be torch.bfloat16, float32 or float64, got {!r}", dtype);
  return dtype.cast<at::ScalarType>();
}

Steps::value_type step_from(const py::handle& triple) {
  const auto [a, b, c] = triple.cast<std::array<double, 3>>();
  return {a, b, c};
}

Steps steps_from(const py::object& coefficients, const py::object& ns_steps) {
  require(is_int(ns_steps) && ns_steps >= py::int_(0) && ns_steps < py::int_(100),
          "ns_steps must be a whole number below 100, got {!r}", ns_steps);
  const int count = ns_steps.cast<int>();
  if (coefficients.equal(py::str("polar_express"))) return optim::polar_express(count);
  Steps steps;
  if (is_triple(coefficients)) {
    steps.assign(count, step_from(coefficients));
    return steps;
  }
  require(is_sequence_of(coefficients, is_triple),
          "ns_coefficients must be (a, b, c), a list with one of those for each step, or "
          "'polar_express'; got {!r}",
          coefficients);
  for (const py::handle triple : coefficients) steps.push_back(step_from(triple));
  require(count == kDefaultSteps || count == std::ssize(steps),
          "ns_coefficients lists {} steps, but ns_steps is {}; leave ns_steps out", steps.size(),
          count);
  return steps;
}

optim::Reading reading_from(const py::object& flatten, const py::object& split,
                            const py::object& split_dim) {
  require(py::make_tuple(0, 1, -1, -2).contains(split_dim),
          "split_dim must be 0 for rows or 1 for columns, got {}", split_dim);
  require(py::make_tuple(py::none(), true, false).contains(flatten),
          "flatten must be True, False or None, got {!r}", flatten);
  const py::object parts = is_int(split) ? py::make_tuple(1) * split : split;
  require(is_sequence_of(parts, is_int),
          "split must be a number of parts or a list of sizes, got {!r}", split);
  return {flatten.cast<std::optional<bool>>(), converted<Shape>(parts, "sizes below 2**63"),
          py::make_tuple(1, -1).contains(split_dim)};
}

MuonOptions options_from(const py::dict& group, const py::object& default_dtype) {
  const py::object dtype = group["ns_dtype"];
  return {.lr = amount_in(group, "lr"),
          .weight_decay = amount_in(group, "weight_decay"),
          .momentum = amount_in(group, "momentum"),
          .nesterov = py::bool_(group["nesterov"]),
          .scaling = scaling_from(group["adjust_lr_fn"]),
          .iteration = {steps_from(group["ns_coefficients"], group["ns_steps"]),
                        amount_in(group, "eps")},
          .ns_dtype = iteration_dtype_from(dtype.is_none() ? default_dtype : dtype),
          .reading = reading_from(group["flatten"], group["split"], group["split_dim"])};
}

}  // namespace

void bind_muon_options(py::module_& module) {
  py::class_<MuonOptions>(module, "MuonOptions", "The checked settings of a parameter group.")
      .def(py::init(&options_from), py::arg("group"), py::arg("default_dtype"))
      .def(
          "count_matrices",
          [](const MuonOptions& self, const Shape& shape) {
            return optim::matrices_of(shape, self.reading).size();
          },
          "In a parameter of this shape. Raises if it cannot be read as matrices.");

  module.def("polar_express", [](int step_count) {
    std::vector<std::array<double, 3>> steps;
    for (const auto& [a, b, c] : optim::polar_express(step_count)) steps.push_back({a, b, c});
    return steps;
  });
}

}  // namespace shardwise::bindings
