#pragma once

// Work that needs part of a sharded tensor in one piece, such as orthogonalising a matrix, is a
// *task*. One rank, its *owner*, gathers the pieces in its staging buffer, does the work, and
// scatters the result to all who hold those pieces. Ranks are numbered by their place in the mesh,
// row-major.

#include <cstdint>
#include <span>
#include <string>
#include <vector>

#include "shardwise/layout/layout.h"

namespace shardwise::plan {

// A range of indices in each dimension.
using Box = std::vector<Interval>;

Shape shape_of(const Box& box);
std::int64_t volume_of(const Box& box);

struct Task {
  Layout layout;  // This is the tensor's layout, without partial values.
  Shape shape;
  Box box;
  double cost = 0;
};

struct Assignment {
  int task = 0;
  int owner = 0;
  // This is where the task starts in the owner's staging buffer, in elements.
  std::int64_t offset = 0;
};

// The tasks that are in the staging buffers at one time.
struct Bucket {
  std::vector<Assignment> assignments;  // By owner, then by offset.
  bool gathers = false;                 // Some owner lacks a piece.
  bool scatters = false;                // Some other rank than the owner needs a result.
};

// Evens out the owners' costs. A task stays among the ranks that hold some of it, so a box that is
// whole on a rank is not gathered. In one bucket an owner scatters at most `capacity` elements, or
// a single task.
std::vector<Bucket> assign_owners(std::span<const Task> tasks, const Shape& mesh_shape,
                                  std::int64_t capacity);

// "0>0 2>0 1>1 | 3>1": the buckets, with each task and its owner.
std::string to_string(std::span<const Bucket> buckets);

// Elements of a task that lie together both in its box and in a rank's shard.
struct Piece {
  Assignment assignment;
  int holder = 0;
  // Of the replicas of a piece, the one in line with the owner is gathered.
  bool is_gathered = false;
  Box in_shard;
  Box in_box;
};

// What one rank takes part in during a bucket.
struct TransferPlan {
  std::vector<Piece> held;   // Its own pieces of all tasks, by owner.
  std::vector<Piece> owned;  // The other ranks' pieces of its own tasks, by holder.
};

TransferPlan plan_transfers(int rank, const Bucket& bucket, std::span<const Task> tasks,
                            const Shape& mesh_shape);

}  // namespace shardwise::plan
