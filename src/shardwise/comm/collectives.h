#pragma once

#include <ATen/core/Tensor.h>

#include "shardwise/shm/communicator.h"

// The shared-memory collectives on CPU tensors of any strides.
namespace shardwise::comm::on_host {

// One call's communicator and options.
struct Context {
  shm::Communicator& communicator;
  const shm::CallOptions& options;
};

void broadcast(Context context, const at::Tensor& tensor, int root);
void all_reduce(Context context, const at::Tensor& tensor, kernels::ReduceOp op);

// `whole` is a tensor for each rank, which may differ in size, or one tensor that divides evenly.
void all_gather(Context context, at::TensorList whole, const at::Tensor& part);
void reduce_scatter(Context context, const at::Tensor& part, at::TensorList whole,
                    kernels::ReduceOp op, double divisor = 1);

}  // namespace shardwise::comm::on_host
