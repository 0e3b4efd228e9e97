#include "shardwise/fsdp/reduction.h"

#include <algorithm>
#include <map>
#include <utility>

namespace shardwise::fsdp {
namespace {

at::Tensor usage_flags(std::span<const Contribution> contributions) {
  std::vector<std::int64_t> flags;
  for (const Contribution& one : contributions) flags.push_back(one.gradient.defined() ? 1 : 0);
  return at::tensor(flags);
}

// The part of a full weight's gradient that each rank sums. All of them sum a scalar's.
std::vector<at::Tensor> parts_of(const at::Tensor& gradient, int ranks) {
  std::vector<at::Tensor> parts;
  for (int rank = 0; rank < ranks; ++rank) {
    const Interval rows = chunk(gradient.dim() == 0 ? 0 : gradient.size(0), ranks, rank);
    parts.push_back(gradient.dim() == 0 ? gradient : gradient.slice(0, rows.start, rows.stop));
  }
  return parts;
}

// On one host a call costs next to nothing, so each gradient goes straight from where backward left
// it through the bounded outboxes, and is freed before the next.
std::vector<at::Tensor> reduce_in_shared_memory(std::vector<Contribution> contributions,
                                                const DeviceMesh& mesh, double divisor) {
  const comm::Group& group = shard_group(mesh);
  const comm::Group* replicas = replica_group(mesh);
  const at::Tensor used = usage_flags(contributions);
  group.all_reduce(used, Reduction::kMax);
  if (replicas != nullptr) replicas->all_reduce(used, Reduction::kMax);

  std::vector<at::Tensor> shards(contributions.size());
  for (std::size_t i = 0; i < shards.size(); ++i) {
    if (used.const_data_ptr<std::int64_t>()[i] == 0) continue;
    auto [parameter, dtype, gradient] = std::move(contributions[i]);
    gradient = gradient.defined() ? gradient.to(dtype).contiguous()
                                  : at::zeros(parameter->full_shape(), dtype);
    // Alone in its group, a rank can keep the gradient, if nothing else refers to it.
    const bool can_keep =
        group.size() == 1 && gradient.use_count() == 1 && gradient.storage().use_count() == 1;
    shards[i] = can_keep ? gradient.variable_data() : at::empty(parameter->local().sizes(), dtype);
    if (!can_keep || divisor != 1) {
      const comm::on_tensors::Parts parts{parts_of(gradient, group.size())};
      group.backend()->run(shm::CallKind::kReduceScatter, gradient, shards[i], [&](auto context) {
        comm::on_tensors::reduce_scatter(context, shards[i], parts, {.divisor = divisor});
      });
    }
    if (replicas != nullptr) replicas->all_reduce(shards[i], Reduction::kSum);
  }
  return shards;
}

// On other backends the gradients of one dtype travel together, in one asynchronous reduce-scatter.
// A flag for each parameter rides at the end, and sums to the number of ranks that used it.
class Bucket {
 public:
  Bucket(std::vector<Contribution> contributions, DeviceMesh mesh)
      : mesh_(std::move(mesh)), used_(usage_flags(contributions)) {
    const comm::Group& group = shard_group(mesh_);
    for (const Contribution& one : contributions) {
      shapes_.push_back(one.parameter->local().sizes().vec());
      widths_.push_back(padded_numel(*one.parameter));
    }
    widths_.push_back(used_.numel());
    const auto options = at::TensorOptions(contributions.front().dtype).device(mesh_.device());
    sums_ = at::empty({c10::sum_integers(widths_)}, options);
    packed_ = at::empty({group.size(), sums_.numel()}, options);

    const std::vector<at::Tensor> columns = packed_.split_with_sizes(widths_, 1);
    for (std::size_t i = 0; i < contributions.size(); ++i) {
      pack(columns[i], std::exchange(contributions[i].gradient, {}));
    }
    columns.back().copy_(used_, /*non_blocking=*/true);
    pending_ = group.start_reduce_scatter(sums_, packed_.view(-1));
  }

  std::vector<at::Tensor> finish(double divisor) {
    pending_.wait();
    packed_.reset();
    if (const comm::Group* replicas = replica_group(mesh_)) {
      replicas->all_reduce(sums_, Reduction::kSum);
    }
    const std::vector<at::Tensor> sums = sums_.split_with_sizes(widths_);
    // Reading the flags would stall an accelerator, and a rank that used everything need not.
    if (!used_.all().item<bool>()) used_ = sums.back().ne(0).to(at::kCPU, at::kLong);
    std::vector<at::Tensor> shards(shapes_.size());
    for (std::size_t i = 0; i < shards.size(); ++i) {
      if (used_.const_data_ptr<std::int64_t>()[i] == 0) continue;
      shards[i] =
          sums[i].narrow(0, 0, c10::multiply_integers(shapes_[i])).view(shapes_[i]) / divisor;
    }
    return shards;
  }

 private:
  static void pack(const at::Tensor& column, const at::Tensor& gradient) {
    if (!gradient.defined()) {
      column.zero_();
    } else if (gradient.numel() == column.numel()) {
      column.copy_(gradient.reshape(column.sizes()));
    } else {
      std::int64_t rank = 0;
      for (const at::Tensor& part : parts_of(gradient, static_cast<int>(column.size(0)))) {
        const at::Tensor row = column[rank++];
        row.slice(0, 0, part.numel()).copy_(part.reshape(-1));
        row.slice(0, part.numel()).zero_();
      }
    }
  }

  DeviceMesh mesh_;
  at::Tensor used_;
  std::vector<Shape> shapes_;
  Shape widths_;
  at::Tensor packed_;  // A row for each rank, and a column of `widths_[i]` for each gradient.
  at::Tensor sums_;
  comm::Pending pending_;
};

PendingShards reduce_in_buckets(std::vector<Contribution> contributions, const DeviceMesh& mesh,
                                double divisor) {
  std::map<at::ScalarType, std::vector<std::size_t>> members_by_dtype;
  for (std::size_t i = 0; i < contributions.size(); ++i) {
    members_by_dtype[contributions[i].dtype].push_back(i);
  }
  std::vector<std::pair<Bucket, std::vector<std::size_t>>> buckets;
  for (const auto& [dtype, members] : members_by_dtype) {
    std::vector<Contribution> alike;
    for (const std::size_t member : members) alike.push_back(std::move(contributions[member]));
    buckets.emplace_back(Bucket(std::move(alike), mesh), members);
  }
  return [buckets = std::move(buckets), count = contributions.size(), divisor]() mutable {
    std::vector<at::Tensor> shards(count);
    for (auto& [bucket, members] : buckets) {
      std::vector<at::Tensor> sums = bucket.finish(divisor);
      for (std::size_t i = 0; i < members.size(); ++i) shards[members[i]] = std::move(sums[i]);
    }
    return shards;
  };
}

}  // namespace

Route agree_on_route(const DeviceMesh& mesh) {
  const comm::Group& group = shard_group(mesh);
  if (!mesh.device().is_cpu() || group.backend() == nullptr) return Route::kBuckets;
  const at::Tensor spans_hosts = at::tensor(group.shared_memory(at::kCPU) == nullptr ? 1 : 0);
  if (const comm::Group* replicas = replica_group(mesh)) {
    replicas->all_reduce(spans_hosts, Reduction::kMax);
  }
  return spans_hosts.item<bool>() ? Route::kBuckets : Route::kSharedMemory;
}

PendingShards start_reduction(std::vector<Contribution> contributions, const DeviceMesh& mesh,
                              Route route, double divisor) {
  if (route == Route::kBuckets) return reduce_in_buckets(std::move(contributions), mesh, divisor);
  return [shards = reduce_in_shared_memory(std::move(contributions), mesh, divisor)]() mutable {
    return std::move(shards);
  };
}

}  // namespace shardwise::fsdp
