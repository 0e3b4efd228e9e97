#include "bindings.h"
#include "shardwise/device/cpu_allocator.h"
#include "shardwise/device/streams.h"
#include "shardwise/device/tracing.h"
#include "shardwise/kernels/vectorized.h"

namespace shardwise::bindings {

void bind_device(py::module_& module) {
  module.def("cache_cpu_memory", &cache_cpu_memory);
  module.def("empty_cpu_cache", &empty_cpu_cache, WithoutGil());
  module.def("upload", &upload, WithoutGil());
  module.def("is_tracing", &is_tracing);
  module.def("multiplies_bf16", &kernels::multiplies_bf16);
  module.def("multiplies_int8", &kernels::multiplies_int8);
  module.def("vector_instructions", &kernels::vector_instructions);
}

}  // namespace shardwise::bindings
