#pragma once

#include <cstdint>
#include <map>
#include <memory>
#include <span>
#include <string>
#include <vector>

#include "shardwise/layout/placement.h"
#include "shardwise/layout/split.h"

namespace shardwise {

// Where the elements of a tensor lie on a mesh. A mesh dimension is an axis of one split, or holds
// partial values, or else replicates. Layouts are interned: they copy and compare as pointers do.
class Layout {
 public:
  using Splits = std::map<std::int64_t, Split>;  // By tensor dimension.
  using Partials = std::map<int, Reduction>;     // By mesh dimension.

  // The default layout is replicated.
  Layout();
  Layout(Splits splits, Partials partials);

  // Applies one placement for each mesh dimension, from left to right.
  static Layout of(std::span<const Placement> placements, const Shape& shape,
                   const Shape& mesh_shape);

  const Splits& splits() const { return data_->splits; }
  const Partials& partials() const { return data_->partials; }
  const Split* split_of(std::int64_t dim) const;
  bool is_replicated() const { return splits().empty() && partials().empty(); }
  Layout without_partials() const;
  // This layout, but replicated along `mesh_dim`.
  Layout without(int mesh_dim) const;
  // This layout with another split of `dim`, whose axes must have no other use.
  Layout with(std::int64_t dim, Split split) const;
  // The layout of a sum over `dim`: the mesh dimensions that split it now hold partial values.
  Layout summed_over(std::int64_t dim) const;
  // The split of `dim`, whose size is `length`, even if it is not divided.
  Split split_or_whole(std::int64_t dim, std::int64_t length) const;
  // This layout on a larger mesh, in which mesh dimension i is `mesh_dims[i]`.
  Layout on(std::span<const int> mesh_dims) const;

  // A split that no placement describes exactly, such as a slice's, reads as a Shard.
  std::vector<Placement> placements(int mesh_rank) const;
  Shape local_shape(Shape shape, std::span<const std::int64_t> coordinate) const;

  // The id is equal for equal layouts, and for no others while this one lives.
  std::intptr_t id() const { return reinterpret_cast<std::intptr_t>(data_.get()); }
  bool operator==(const Layout&) const = default;

 private:
  struct Data {
    Splits splits;
    Partials partials;
  };

  static std::shared_ptr<const Data> intern(Data data);

  std::shared_ptr<const Data> data_;
};

// "dim 0 over mesh 0,1 [0:3>0 3:5>1]; P(sum) over mesh 2", or "replicated".
std::string to_string(const Layout& layout);

}  // namespace shardwise
