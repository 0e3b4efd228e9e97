#pragma once

#include <pybind11/chrono.h>
#include <pybind11/stl.h>
#include <torch/csrc/utils/pybind.h>

namespace shardwise::bindings {

namespace py = pybind11;

// Every call that may wait for another rank needs this, since background threads need Python's lock
// to let go of tensors.
using WithoutGil = py::call_guard<py::gil_scoped_release>;

void bind_errors(py::module_& module);
void bind_layout(py::module_& module);
void bind_device(py::module_& module);
void bind_comm(py::module_& module);
void bind_collectives(py::module_& module);
void bind_heap(py::module_& module);
void bind_dtensor(py::module_& module);
void bind_checkpoint(py::module_& module);
void bind_data(py::module_& module);
void bind_debug(py::module_& module);
void bind_fsdp(py::module_& module);
void bind_moe(py::module_& module);
void bind_nn(py::module_& module);
void bind_offload(py::module_& module);
void bind_recovery(py::module_& module);
void bind_muon_options(py::module_& module);
void bind_optim(py::module_& module);
void bind_parallel_plans(py::module_& module);
void bind_planner(py::module_& module);
void bind_pipeline_plan(py::module_& module);
void bind_pipeline(py::module_& module);

}  // namespace shardwise::bindings
