#pragma once

// How a call of a layer begins: the ranks check their inputs, and tell each other what they ask of
// the experts. That one all-gather is also the fence between this pass and whatever came before.

#include <cstdint>
#include <span>
#include <string>
#include <vector>

#include <ATen/core/Tensor.h>

#include "shardwise/dtensor/device_mesh.h"
#include "shardwise/plan/tiling.h"

namespace shardwise::moe {

struct Sizes {
  std::int64_t experts;
  std::int64_t hidden;
  std::int64_t intermediate;

  Shape gate_up() const { return {experts, 2 * intermediate, hidden}; }
  Shape down() const { return {experts, hidden, intermediate}; }
};

struct Inputs {
  at::Tensor tokens;   // [T, hidden]
  at::Tensor choices;  // [T, K]: the experts of each token.
  at::Tensor scales;   // [T, K]: the routing weights.
  at::Tensor gate_up;  // The weights are DTensors, sharded by experts.
  at::Tensor down;
};

// All but `choices` is the same on every rank.
struct Routing {
  tiling::Demand demand;
  at::Tensor choices;    // Contiguous int64 on the CPU.
  at::ScalarType dtype;  // The layer computes in this dtype.
  bool needs_gradient;   // Some input on some rank needs one.
  bool needs_pool;       // Some rank's weights are not in the pool.
};

// `integers` must be a contiguous tensor on the CPU.
inline std::span<const std::int64_t> values_of(const at::Tensor& integers) {
  return {integers.const_data_ptr<std::int64_t>(), static_cast<std::size_t>(integers.numel())};
}

// What is wrong with the weights, or "".
std::string problem_with_weights(const Inputs& inputs, const Sizes& sizes,
                                 const DeviceMesh& expert_mesh);

// Collective. Bad inputs on any rank raise on all, and the group goes on.
Routing route(const Inputs& inputs, const Sizes& sizes, const DeviceMesh& expert_mesh,
              bool needs_pool, const std::string& layer);

// A number for each of `choices`, in its shape: those of an expert count up from its `starts`.
at::Tensor number_choices(const at::Tensor& choices, std::vector<std::int64_t> starts);

}  // namespace shardwise::moe
