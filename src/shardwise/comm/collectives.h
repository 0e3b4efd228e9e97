#pragma once

#include <cstdint>
#include <vector>

#include <ATen/core/Tensor.h>

#include "shardwise/transport/communicator.h"

// A communicator's collectives on CPU tensors of any strides. Bad arguments are refused before
// anything is sent.
namespace shardwise::comm::on_tensors {

// One call's communicator and options.
struct Context {
  transport::Communicator& communicator;
  const shm::CallOptions& options;
  // A dry run only checks the arguments, so that a call is refused before it is queued.
  bool is_dry_run = false;
};

struct Op {
  kernels::ReduceOp kind = kernels::ReduceOp::kSum;
  double factor = 1;   // This multiplies this rank's values before the sum.
  double divisor = 1;  // This divides the sum.
};

// A part for each rank: a tensor each, or the rows of one tensor, in even shares or by `splits`.
struct Parts {
  std::vector<at::Tensor> tensors;
  bool is_list = true;
  std::vector<std::int64_t> splits{};

  static Parts of(const at::Tensor& whole, std::vector<std::int64_t> splits = {}) {
    return {{whole}, /*is_list=*/false, std::move(splits)};
  }
};

void barrier(Context context);
void broadcast(Context context, const at::Tensor& tensor, int root);
void reduce(Context context, const at::Tensor& tensor, Op op, int root);
// This alone takes sparse tensors too.
void all_reduce(Context context, const at::Tensor& tensor, Op op);

// `gather` and `scatter` use the `whole` of the root alone.
void gather(Context context, const Parts& whole, const at::Tensor& part, int root);
void scatter(Context context, const at::Tensor& part, const Parts& whole, int root);

void all_gather(Context context, const Parts& whole, const at::Tensor& part);
void reduce_scatter(Context context, const at::Tensor& part, const Parts& whole, Op op);
void all_to_all(Context context, const Parts& outputs, const Parts& inputs);

}  // namespace shardwise::comm::on_tensors
