#include "shardwise/layout/redistribution.h"

#include <algorithm>
#include <array>
#include <optional>
#include <set>
#include <utility>

#include "shardwise/layout/region.h"

namespace shardwise::redistribution {
namespace {

using Kind = Step::Kind;

// `split` as it was when it had only its first `axes`.
Split coarsened_to(Split split, std::size_t axes) {
  while (split.axes().size() > axes) split = split.coarsened();
  return split;
}

// How many leading axes divide the two alike.
std::size_t shared_axes(const Split& a, const Split& b) {
  std::size_t count = std::min(a.axes().size(), b.axes().size());
  while (count > 0 && !coarsened_to(a, count).divides_like(coarsened_to(b, count))) --count;
  return count;
}

bool is_split_along(const Layout& layout, int mesh_dim) {
  return std::ranges::any_of(layout.splits(),
                             [&](const auto& entry) { return entry.second.has_axis(mesh_dim); });
}

std::int64_t shard_count(const Layout& layout) {
  std::int64_t count = 1;
  for (const auto& [dim, split] : layout.splits()) count *= split.owner_count();
  return count;
}

class StepPlanner {
 public:
  StepPlanner(Layout from, const Layout& to, const Shape& shape)
      : now_(std::move(from)), to_(to), shape_(shape) {}

  std::vector<Step> run() && {
    while (split_further(Kind::kKeep) || split_further(Kind::kReduceScatter)) continue;
    scatter_partials_early();
    // Partial values move like any others, so they are reduced where they are fewer.
    if (shard_count(to_) <= shard_count(now_)) reduce();
    exchange();
    reduce();
    gather();
    for (const auto& [mesh_dim, reduction] : to_.partials()) {
      if (now_.partials().contains(mesh_dim)) continue;
      Layout::Partials partials = now_.partials();
      partials[mesh_dim] = reduction;
      take(Kind::kUnreduce, {now_.splits(), std::move(partials)}, {mesh_dim});
    }
    return std::move(steps_);
  }

 private:
  Split split_in(const Layout& layout, std::int64_t dim) const {
    return layout.split_or_whole(dim, shape_[dim]);
  }

  // The layout as it is now, with another split of `dim` and nothing pending along `mesh_dim`.
  Layout with(std::int64_t dim, Split split, int mesh_dim) const {
    Layout::Splits splits = now_.splits();
    splits.insert_or_assign(dim, std::move(split));
    Layout::Partials partials = now_.partials();
    partials.erase(mesh_dim);
    return {std::move(splits), std::move(partials)};
  }

  void take(Kind kind, Layout next, std::vector<int> mesh_dims, std::int64_t dim = 0) {
    steps_.push_back({kind, now_, next, std::move(mesh_dims), dim});
    now_ = std::move(next);
  }

  // Adds an axis of the target that is next in line in its dimension, if `kind` of step can.
  bool split_further(Kind kind) {
    return std::ranges::any_of(to_.splits(), [&](const auto& entry) {
      const auto& [dim, wanted] = entry;
      const Split present = split_in(now_, dim);
      const std::size_t done = present.axes().size();
      if (done >= wanted.axes().size() || shared_axes(present, wanted) < done) return false;
      const int mesh_dim = wanted.axes()[done].mesh_dim;
      const bool is_partial = now_.partials().contains(mesh_dim);
      if (is_split_along(now_, mesh_dim) || is_partial != (kind == Kind::kReduceScatter))
        return false;
      take(kind, with(dim, coarsened_to(wanted, done + 1), mesh_dim), {mesh_dim}, dim);
      return true;
    });
  }

  // This scatters before the target's earlier axes have, and the exchange puts the order right. It
  // still moves less than reducing on every rank.
  void scatter_partials_early() {
    for (const auto& [dim, wanted] : to_.splits()) {
      for (const Split::Axis& axis : wanted.axes()) {
        if (!now_.partials().contains(axis.mesh_dim)) continue;
        take(Kind::kReduceScatter, with(dim, split_in(now_, dim).refined(axis), axis.mesh_dim),
             {axis.mesh_dim}, dim);
      }
    }
  }

  void reduce() {
    for (const auto& [mesh_dim, reduction] : Layout::Partials(now_.partials())) {
      const auto wanted = to_.partials().find(mesh_dim);
      if (wanted != to_.partials().end() && wanted->second == reduction) continue;
      Layout::Partials partials = now_.partials();
      partials.erase(mesh_dim);
      take(Kind::kReduce, {now_.splits(), std::move(partials)}, {mesh_dim});
    }
  }

  // Moves to the target layout, apart from the splits that have only to be gathered.
  void exchange() {
    Layout::Splits splits;
    std::set<int> mesh_dims;
    for (std::int64_t dim = 0; dim < std::ssize(shape_); ++dim) {
      const Split present = split_in(now_, dim);
      const Split wanted = split_in(to_, dim);
      const std::size_t shared = shared_axes(present, wanted);
      const auto others = std::span(present.axes()).subspan(shared);
      const bool only_gathers =
          shared == wanted.axes().size() && std::ranges::none_of(others, [&](const auto& axis) {
            return is_split_along(to_, axis.mesh_dim);
          });
      splits.emplace(dim, only_gathers ? present : wanted);
      if (only_gathers) continue;
      for (const Split::Axis& axis : others) mesh_dims.insert(axis.mesh_dim);
    }
    Layout next(std::move(splits), now_.partials());
    if (next == now_) return;
    take(mesh_dims.empty() ? Kind::kKeep : Kind::kExchange, std::move(next),
         {mesh_dims.begin(), mesh_dims.end()});
  }

  void gather() {
    // Padding is free but makes data larger, so it comes after as many gathers as it can.
    while (join_one(Kind::kGather) || join_one(Kind::kPad)) continue;
  }

  bool join_one(Kind kind) {
    const Layout before = now_;
    return std::ranges::any_of(before.splits(), [&](const auto& entry) {
      const auto& [dim, split] = entry;
      if (split.axes().size() == split_in(to_, dim).axes().size()) return false;
      const int mesh_dim = split.axes().back().mesh_dim;
      const auto wanted = to_.partials().find(mesh_dim);
      const bool pads = wanted != to_.partials().end() && wanted->second == Reduction::kSum;
      if (pads != (kind == Kind::kPad)) return false;
      const Layout joined = with(dim, split.coarsened(), mesh_dim);
      Layout::Partials partials = joined.partials();
      if (pads) partials.insert(*wanted);
      take(kind, {joined.splits(), std::move(partials)}, {mesh_dim}, dim);
      return true;
    });
  }

  Layout now_;
  const Layout& to_;
  const Shape& shape_;
  std::vector<Step> steps_;
};

}  // namespace

std::vector<Step> plan(const Layout& from, const Layout& to, const Shape& shape) {
  return StepPlanner(from, to, shape).run();
}

std::string to_string(const std::vector<Step>& steps) {
  static constexpr auto kNames =
      std::to_array({"keep", "reduce_scatter", "reduce", "exchange", "gather", "pad", "unreduce"});
  std::string text;
  for (const Step& step : steps) {
    text +=
        std::string(text.empty() ? "" : " ") + kNames.at(static_cast<std::size_t>(step.kind)) + "(";
    for (const int& mesh_dim : step.mesh_dims) {
      text += (&mesh_dim == step.mesh_dims.data() ? "mesh " : ",") + std::to_string(mesh_dim);
    }
    const bool has_dim = step.kind == Kind::kReduceScatter || step.kind == Kind::kGather;
    text += has_dim ? ", dim " + std::to_string(step.dim) + ")" : ")";
  }
  return text;
}

std::int64_t elements_received(const Step& step, const Shape& shape, const Shape& mesh_shape,
                               const Shape& coordinate) {
  const Region before(step.from, shape, coordinate);
  const Region after(step.to, shape, coordinate);
  const std::int64_t ranks = step.mesh_dims.empty() ? 1 : mesh_shape[step.mesh_dims.front()];
  switch (step.kind) {
    case Kind::kReduceScatter:
      return (ranks - 1) * after.volume();
    case Kind::kReduce:
      return 2 * (ranks - 1) * after.volume() / ranks;
    case Kind::kExchange:
    case Kind::kGather:
      return after.volume() - Overlap(before, after).volume();
    default:
      return 0;
  }
}

}  // namespace shardwise::redistribution
