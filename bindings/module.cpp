#include "bindings.h"

PYBIND11_MODULE(_C, module) {
  using namespace shardwise::bindings;
  module.doc() = "Shardwise's C++ core. Private: use the names of the shardwise package.";
  bind_errors(module);
  bind_layout(module);
  bind_device(module);
  bind_comm(module);
  bind_collectives(module);
  bind_heap(module);
  bind_dtensor(module);
  bind_checkpoint(module);
  bind_data(module);
  bind_debug(module);
  bind_fsdp(module);
  bind_moe(module);
  bind_nn(module);
  bind_offload(module);
  bind_recovery(module);
  bind_muon_options(module);
  bind_optim(module);
  bind_parallel_plans(module);
  bind_planner(module);
  bind_pipeline_plan(module);
  bind_pipeline(module);
}
