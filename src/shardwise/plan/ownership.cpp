#include "shardwise/plan/ownership.h"

#include <algorithm>
#include <functional>
#include <map>
#include <numeric>
#include <optional>
#include <utility>

#include "shardwise/layout/region.h"

namespace shardwise::plan {
namespace {

std::int64_t product(const Shape& shape) {
  return std::reduce(shape.begin(), shape.end(), std::int64_t{1}, std::multiplies());
}

std::optional<std::int64_t> sole_owner(const Split& split, Interval range) {
  const auto block = std::ranges::upper_bound(split.blocks(), range.start, {}, &Split::Block::stop);
  if (block == split.blocks().end() || block->stop < range.stop) return std::nullopt;
  return block->owner;
}

// Where the holders of a task are.
struct Reach {
  static constexpr std::int64_t kAny = -1;

  Reach(const Task& task, const Shape& mesh_shape)
      : coordinate(mesh_shape.size(), kAny), replicas(product(mesh_shape)) {
    for (const auto& [dim, split] : task.layout.splits()) {
      replicas /= split.owner_count();
      std::optional<std::int64_t> owner = sole_owner(split, task.box[dim]);
      is_whole = is_whole && owner.has_value();
      if (!owner) continue;
      for (std::size_t i = split.axes().size(); i-- > 0; *owner /= split.axes()[i].size) {
        coordinate[split.axes()[i].mesh_dim] = *owner % split.axes()[i].size;
      }
    }
  }

  std::vector<int> ranks(const Shape& mesh_shape) const {
    std::vector<int> found{0};
    for (std::size_t dim = 0; dim < mesh_shape.size(); ++dim) {
      for (const int outer : std::exchange(found, {})) {
        for (std::int64_t i = 0; i < mesh_shape[dim]; ++i) {
          if (coordinate[dim] != kAny && coordinate[dim] != i) continue;
          found.push_back(static_cast<int>((outer * mesh_shape[dim]) + i));
        }
      }
    }
    return found;
  }

  Shape coordinate;
  std::int64_t replicas;
  bool is_whole = true;
};

struct Load {
  double cost = 0;  // This is the rank's cost over all buckets.
  std::size_t bucket = 0;
  std::int64_t used = 0;
  std::int64_t scattered = 0;
};

bool is_in_line(const Layout& layout, Shape holder, const Shape& owner) {
  for (const auto& [dim, split] : layout.splits()) {
    for (const Split::Axis& axis : split.axes()) holder[axis.mesh_dim] = owner[axis.mesh_dim];
  }
  return holder == owner;
}

void add_pieces(std::vector<Piece>& found, const Task& task, const Assignment& assignment,
                int holder, const Shape& mesh_shape) {
  const Shape coordinate = coordinate_at(holder, mesh_shape);
  const Region shard(task.layout, task.shape, coordinate);
  Region box = shard;
  for (std::size_t dim = 0; dim < task.box.size(); ++dim) box.intervals[dim] = {task.box[dim]};

  const Shape owner = coordinate_at(assignment.owner, mesh_shape);
  std::vector<Piece> pieces{{assignment, holder, is_in_line(task.layout, coordinate, owner)}};
  const Overlap overlap(shard, box);
  for (const auto& runs : overlap.runs) {
    for (const Piece& outer : std::exchange(pieces, {})) {
      for (const auto& [in_shard, in_box, size] : runs) {
        Piece& piece = pieces.emplace_back(outer);
        piece.in_shard.push_back({in_shard, in_shard + size});
        piece.in_box.push_back({in_box, in_box + size});
      }
    }
  }
  std::ranges::move(pieces, std::back_inserter(found));
}

}  // namespace

Shape shape_of(const Box& box) {
  Shape shape(box.size());
  std::ranges::transform(box, shape.begin(), &Interval::size);
  return shape;
}

std::int64_t volume_of(const Box& box) { return product(shape_of(box)); }

std::vector<Bucket> assign_owners(std::span<const Task> tasks, const Shape& mesh_shape,
                                  std::int64_t capacity) {
  std::vector<Reach> reaches;
  std::map<Shape, std::vector<int>> ranks_at;
  std::vector<const std::vector<int>*> candidates;
  for (const Task& task : tasks) {
    const Reach& reach = reaches.emplace_back(task, mesh_shape);
    std::vector<int>& ranks = ranks_at[reach.coordinate];
    if (ranks.empty()) ranks = reach.ranks(mesh_shape);
    candidates.push_back(&ranks);
  }
  // Those with least choice go first, and the cheap ones last, to fill the gaps.
  std::vector<int> order(tasks.size());
  std::iota(order.begin(), order.end(), 0);
  std::ranges::stable_sort(
      order, {}, [&](int task) { return std::pair(candidates[task]->size(), -tasks[task].cost); });

  std::vector<Load> loads(product(mesh_shape));
  std::vector<Bucket> buckets;
  for (const int task : order) {
    const int owner =
        std::ranges::min(*candidates[task], {}, [&](int rank) { return loads[rank].cost; });
    const Reach& reach = reaches[task];
    const std::int64_t volume = volume_of(tasks[task].box);
    Load& load = loads[owner];
    if (load.used > 0 && load.scattered + (volume * reach.replicas) > capacity) {
      load = {.cost = load.cost, .bucket = load.bucket + 1};
    }
    if (load.bucket == buckets.size()) buckets.emplace_back();
    Bucket& bucket = buckets[load.bucket];
    bucket.assignments.push_back({task, owner, load.used});
    bucket.gathers = bucket.gathers || !reach.is_whole;
    bucket.scatters = bucket.scatters || !reach.is_whole || reach.replicas > 1;
    load.cost += tasks[task].cost;
    load.used += volume;
    load.scattered += volume * reach.replicas;
  }
  for (Bucket& bucket : buckets) {
    std::ranges::stable_sort(bucket.assignments, {}, &Assignment::owner);
  }
  return buckets;
}

std::string to_string(std::span<const Bucket> buckets) {
  std::string text;
  for (const Bucket& bucket : buckets) {
    if (!text.empty()) text += " |";
    for (const auto& [task, owner, offset] : bucket.assignments) {
      text += (text.empty() ? "" : " ") + std::to_string(task) + ">" + std::to_string(owner);
    }
  }
  return text;
}

TransferPlan plan_transfers(int rank, const Bucket& bucket, std::span<const Task> tasks,
                            const Shape& mesh_shape) {
  TransferPlan transfers;
  std::vector<Assignment> own;
  for (const Assignment& assignment : bucket.assignments) {
    add_pieces(transfers.held, tasks[assignment.task], assignment, rank, mesh_shape);
    if (assignment.owner == rank) own.push_back(assignment);
  }
  const std::int64_t holders = bucket.scatters ? product(mesh_shape) : 0;
  for (int holder = 0; holder < holders; ++holder) {
    if (holder == rank) continue;
    for (const Assignment& assignment : own) {
      add_pieces(transfers.owned, tasks[assignment.task], assignment, holder, mesh_shape);
    }
  }
  return transfers;
}

}  // namespace shardwise::plan
