#include "shardwise/debug/simulated_ranks.h"

#include <chrono>
#include <numeric>
#include <variant>
#include <vector>

#include <ATen/ops/arange.h>
#include <ATen/ops/where.h>

#include "shardwise/comm/join.h"
#include "shardwise/dtensor/dtensor.h"

namespace shardwise::debug {
namespace {

at::Tensor partial_value(const at::Tensor& tensor, Reduction reduction, std::int64_t rank,
                         std::int64_t size) {
  if (reduction == Reduction::kMax || reduction == Reduction::kMin) {
    // Each element has its value on one rank, and one that loses against it on the others.
    const at::Tensor is_own =
        at::arange(tensor.numel()).view(tensor.sizes()).remainder(size).eq(rank);
    return at::where(is_own, tensor, tensor.add(reduction == Reduction::kMin ? 1 : -1));
  }
  // The factors are 2, -1 and zeros, since 2x - x is x without any rounding.
  const std::int64_t factor = rank < 2 ? 2 - (3 * rank) : 0;
  return at::where(tensor.isfinite(), tensor.mul(factor), tensor);
}

}  // namespace

DeviceMesh join_threads(const c10::intrusive_ptr<c10d::Store>& store, int rank, int size) {
  std::vector<int> ranks(size);
  std::iota(ranks.begin(), ranks.end(), 0);
  return {at::kCPU, {comm::join_group(store, {rank, ranks, std::chrono::seconds(60)})}, ranks};
}

at::Tensor distribute_unevenly(const at::Tensor& tensor, const DeviceMesh& mesh,
                               const Placement& placement) {
  const Placements placements{placement};
  const auto* partial = std::get_if<Partial>(&placement);
  if (partial == nullptr) return distribute_tensor(tensor, mesh, placements, std::nullopt);
  const at::Tensor local =
      partial_value(tensor, partial->reduction, mesh.coordinate()[0], mesh.shape()[0]);
  return from_local(local.contiguous(), mesh, placements, tensor.sizes().vec());
}

}  // namespace shardwise::debug
