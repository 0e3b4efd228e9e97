#include "shardwise/comm/group.h"

#include <algorithm>
#include <utility>
#include <vector>

#include "shardwise/device/compat.h"

namespace shardwise::comm {
namespace {

template <class Options>
Options synchronous() {
  Options options;
  options.asyncOp = false;
  return options;
}

}  // namespace

Group::Group(c10::intrusive_ptr<c10d::ProcessGroup> group)
    : group_(std::move(group)), rank_(group_->getRank()), size_(group_->getSize()) {
  if (std::ranges::any_of(group_->getDeviceTypes(), &at::Device::is_cpu)) {
    backend_ = dynamic_cast<Backend*>(group_->getBackend(at::kCPU).get());
  }
}

void Group::broadcast(const at::Tensor& tensor, int root) const {
  auto options = synchronous<c10d::BroadcastOptions>();
  options.rootRank = root;
  std::vector tensors{tensor};
  Pending(group_->broadcast(tensors, options)).wait();
}

void Group::all_reduce(const at::Tensor& tensor, Reduction reduction) const {
  auto options = synchronous<c10d::AllreduceOptions>();
  if (reduction == Reduction::kMax) options.reduceOp = c10d::ReduceOp::MAX;
  if (reduction == Reduction::kMin) options.reduceOp = c10d::ReduceOp::MIN;
  std::vector tensors{tensor.is_complex() ? at::view_as_real(tensor) : tensor};
  Pending(group_->allreduce(tensors, options)).wait();
  if (reduction == Reduction::kAvg) tensor.div_(size_);  // Not every backend has AVG.
}

at::Tensor Group::all_gather(const at::Tensor& part) const {
  std::vector<std::int64_t> shape = part.sizes().vec();
  shape.insert(shape.begin(), size_);
  const at::Tensor whole = at::empty(shape, part.options());
  at::Tensor output = whole.view(-1);
  at::Tensor input = part.contiguous().view(-1);
  Pending(compat::all_gather_flat(*group_, output, input, synchronous<c10d::AllgatherOptions>()))
      .wait();
  return whole;
}

Pending Group::start_all_gather(at::Tensor whole, at::Tensor part) const {
  return Pending(compat::all_gather_flat(*group_, whole, part));
}

Pending Group::start_reduce_scatter(at::Tensor part, at::Tensor whole) const {
  return Pending(compat::reduce_scatter_flat(*group_, part, whole));
}

}  // namespace shardwise::comm
