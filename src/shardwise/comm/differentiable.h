#pragma once

// Collectives on plain tensors that autograd can follow, to any order, on any c10d backend. The
// gradients are those of the sum of all ranks' losses, so every rank must run the backward too.
// Inputs are left as they are. Unless a function takes splits, all ranks pass one shape.

#include <cstdint>
#include <functional>

#include <ATen/core/Tensor.h>

#include "shardwise/comm/group.h"

namespace shardwise::collectives {

using comm::Group;

// The ranks' tensors, joined along `dim`.
at::Tensor all_gather(const at::Tensor& tensor, std::int64_t dim, const Group& group);

// Where several ranks hold the maximum or minimum, they share its gradient, as in `amax`.
at::Tensor all_reduce(const at::Tensor& tensor, const Group& group, Reduction op = Reduction::kSum);

// This rank's even share, along `dim`, of the reduction.
at::Tensor reduce_scatter(const at::Tensor& tensor, std::int64_t dim, const Group& group,
                          Reduction op = Reduction::kSum);

// Sends each rank its even share along `split_dim`, and joins what comes along `concat_dim`.
at::Tensor all_to_all(const at::Tensor& tensor, std::int64_t split_dim, std::int64_t concat_dim,
                      const Group& group);

// Sends rank r the next `input_splits[r]` rows, and gets `output_splits[r]` from it. Empty splits
// mean even shares of the input's rows.
at::Tensor all_to_all_single(const at::Tensor& tensor, Group::Splits output_splits,
                             Group::Splits input_splits, const Group& group);

// `all_to_all_single` in the background. Its backward overlaps likewise: the gradient travels while
// autograd goes through what was computed between the start and `wait`.
class AsyncAllToAll {
 public:
  // `tensor` must not change before `wait`.
  AsyncAllToAll(const at::Tensor& tensor, Group::Splits output_splits, Group::Splits input_splits,
                const Group& group);

  // Gives the same tensor each time.
  at::Tensor wait();

 private:
  at::Tensor started_;  // The input with one more node, until `wait`.
  std::function<at::Tensor(const at::Tensor&)> depart_;
  comm::Pending pending_;
  at::Tensor output_;
};

}  // namespace shardwise::collectives
