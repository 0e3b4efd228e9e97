#include "shardwise/pipeline/ties.h"

#include <utility>

#include "shardwise/dtensor/dtensor.h"
#include "shardwise/dtensor/impl.h"
#include "shardwise/dtensor/redistribute.h"

namespace shardwise::pipeline {
namespace {

std::span<const int> others_of(const Tie& tie) { return std::span(tie.ranks).subspan(1); }

// The part of the gradient that goes with the parameter's own shard.
at::Tensor local_gradient(const at::Tensor& parameter) {
  const at::Tensor& gradient = parameter.grad();
  if (!gradient.defined()) return {};
  if (!is_dtensor(parameter)) return gradient.to_dense();
  const dtensor::Contents& contents = dtensor::contents_of(parameter);
  return dtensor::piece_of(gradient, contents.mesh, contents.layout);
}

void set_local_gradient(const at::Tensor& parameter, const at::Tensor& local) {
  at::Tensor gradient = local;
  if (local.defined() && is_dtensor(parameter)) {
    const dtensor::Contents& contents = dtensor::contents_of(parameter);
    gradient = from_local(local, contents.mesh, contents.layout, parameter.sizes().vec());
  }
  parameter.mutable_grad() = std::move(gradient);
}

}  // namespace

void Ties::share_values() {
  const at::NoGradGuard no_grad;
  for (const Tie& tie : ties_) {
    const at::Tensor& local = dtensor::local_of(tie.parameter);
    if (rank_ == tie.ranks.front()) {
      for (const int other : others_of(tie)) send(local, other);
    } else {
      local.copy_(receive(tie.ranks.front()));
    }
  }
}

void Ties::drop_copied_gradients() {
  for (const Tie& tie : ties_) {
    if (rank_ != tie.ranks.front()) tie.parameter.mutable_grad().reset();
  }
}

void Ties::sum_gradients() {
  const at::NoGradGuard no_grad;
  for (const Tie& tie : ties_) {
    at::Tensor sum = local_gradient(tie.parameter);
    if (rank_ == tie.ranks.front()) {
      for (const int other : others_of(tie)) {
        const at::Tensor term = receive(other);
        if (term.defined()) sum = sum.defined() ? sum.add_(term) : term;
      }
      for (const int other : others_of(tie)) send(sum, other);
    } else {
      send(sum, tie.ranks.front());
      sum = receive(tie.ranks.front());
    }
    set_local_gradient(tie.parameter, sum);
  }
}

void Ties::send(const at::Tensor& tensor, int to) {
  messenger_.send(pack({tensor}, pipeline_mesh_), to);
}

at::Tensor Ties::receive(int from) { return std::get<Tensors>(messenger_.receive(from)).at(0); }

}  // namespace shardwise::pipeline
