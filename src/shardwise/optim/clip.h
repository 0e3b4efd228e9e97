#pragma once

#include <optional>
#include <span>
#include <vector>

#include <ATen/core/Tensor.h>

#include "shardwise/dtensor/device_mesh.h"

namespace shardwise {

// For a model whose other stages are on the other ranks of a pipeline.
struct OtherStages {
  DeviceMesh line;  // This is the 1-D mesh of the pipeline's ranks.
  // Further gradients to scale, of tied weights that another rank counts.
  std::vector<at::Tensor> copies{};
};

// Scales the gradients of `parameters` so that their joint norm is at most `max_norm`, and returns
// the norm before that as a plain tensor, equal on all ranks. Replicas and tied weights count once.
//
// It takes one all-reduce for each process group that shards a gradient: one in all under FSDP and
// HSDP.
at::Tensor clip_grad_norm_(std::span<const at::Tensor> parameters, double max_norm,
                           double norm_type = 2, bool error_if_nonfinite = false);

// These are the two halves of `clip_grad_norm_`: listing each parameter's gradient once, and
// clipping those.
std::vector<at::Tensor> gradients_of(std::span<const at::Tensor> parameters);
at::Tensor clip_norm_(std::span<const at::Tensor> gradients, double max_norm, double norm_type,
                      bool error_if_nonfinite, const std::optional<OtherStages>& others = {});

}  // namespace shardwise
