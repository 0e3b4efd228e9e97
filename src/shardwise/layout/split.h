#pragma once

#include <compare>
#include <cstdint>
#include <optional>
#include <span>
#include <string>
#include <vector>

namespace shardwise {

struct Interval {
  std::int64_t start = 0;
  std::int64_t stop = 0;

  std::int64_t size() const { return stop - start; }
  auto operator<=>(const Interval&) const = default;
};

// The `index`th of `count` chunks of `length` indices, as torch.chunk cuts them.
Interval chunk(std::int64_t length, std::int64_t count, std::int64_t index);

// How one dimension of a tensor is divided: into consecutive *blocks*, each with an *owner*. A rank
// holds its owner's blocks, joined in order. Owners number the coordinates of the mesh dimensions
// in `axes`, row-major. Shard and StridedShard are special cases; slices and reshapes make others.
class Split {
 public:
  struct Axis {
    int mesh_dim = 0;
    std::int64_t size = 1;
    // This only names the placement. The blocks alone decide who holds what.
    std::int64_t split_factor = 1;
    bool operator==(const Axis&) const = default;
  };

  struct Block {
    std::int64_t stop = 0;  // It starts where the one before stops.
    std::int64_t owner = 0;
    bool operator==(const Block&) const = default;
  };

  // A dimension that is not divided yet.
  explicit Split(std::int64_t length);
  // Empty blocks are dropped, and neighbours with one owner are joined.
  Split(std::vector<Axis> axes, std::span<const Block> blocks);

  // A dimension made of `parts` of the given sizes, each divided among all owners: as torch.chunk
  // cuts it, or as that many equal `groups`, such as heads, of which no owner has two more than
  // another.
  static Split of_parts(Axis axis, std::span<const std::int64_t> parts,
                        std::optional<std::int64_t> groups);
  // Each owner has a block of the first half and its mirror image in the second, so that all have
  // equally much before them. That evens out causal attention.
  static Split zigzag(Axis axis, std::int64_t length);

  const std::vector<Axis>& axes() const { return axes_; }
  const std::vector<Block>& blocks() const { return blocks_; }
  std::int64_t length() const { return blocks_.empty() ? 0 : blocks_.back().stop; }
  std::int64_t owner_count() const;
  std::int64_t owner_at(std::span<const std::int64_t> coordinate) const;

  std::vector<Interval> intervals_of(std::int64_t owner) const;
  // How many of the indices below `stop` the owner holds.
  std::int64_t held_before(std::int64_t owner, std::int64_t stop) const;
  std::int64_t size_of(std::int64_t owner) const { return held_before(owner, length()); }
  bool leaves_an_owner_empty() const;

  // Shards what each owner holds along one more mesh dimension.
  Split refined(Axis axis) const;
  // Undoes the last refinement.
  Split coarsened() const;
  // Joins the owners that differ only along `mesh_dim`.
  Split without(int mesh_dim) const;
  // This dimension, and then one that has the same axes.
  Split followed_by(const Split& next) const;
  // The split of the indices in `range`, which stay with their owners.
  Split sliced(Interval range) const;
  // Every index becomes `factor` neighbouring indices, and the reverse where the blocks allow it.
  Split stretched(std::int64_t factor) const;
  std::optional<Split> shrunk(std::int64_t factor) const;

  // The dimension is laid end to end `count` times, and the reverse where all parts are split
  // alike.
  Split repeated(std::int64_t count) const;
  std::optional<Split> period(std::int64_t count) const;

  bool has_axis(int mesh_dim) const;
  // These two compare mesh dimensions and blocks, whatever the placements are named.
  bool has_axes_of(const Split& other) const;
  bool divides_like(const Split& other) const;
  bool operator==(const Split&) const = default;

 private:
  void append(Block block);

  std::vector<Axis> axes_;
  std::vector<Block> blocks_;
};

// "0:3>0 3:5>1", each block with its owner.
std::string to_string(const Split& split);

}  // namespace shardwise
