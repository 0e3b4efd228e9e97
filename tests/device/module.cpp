#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include "backend.h"
#include "runtime.h"

PYBIND11_DECLARE_HOLDER_TYPE(T, c10::intrusive_ptr<T>, true)

PYBIND11_MODULE(_simulated_device, module) {
  using namespace simulated;
  register_runtime();
  module.def("make_backend", &make_backend);
  module.def("synchronize", &synchronize, pybind11::call_guard<pybind11::gil_scoped_release>());
  module.def("count_waits", &count_waits);
  module.def("ignore_waits", &ignore_waits);
  module.def("memory_allocated", [] { return memory_use(/*resets_peak=*/false).now; });
  module.def("max_memory_allocated", [] { return memory_use(/*resets_peak=*/false).peak; });
  module.def("reset_peak_memory_stats", [] { memory_use(/*resets_peak=*/true); });
}
