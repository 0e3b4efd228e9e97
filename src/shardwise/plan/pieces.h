#pragma once

// A checkpoint stores a tensor as *pieces*: the regions that ranks held, each as a dense array.

#include <cstdint>
#include <span>
#include <vector>

#include "shardwise/layout/region.h"

namespace shardwise::pieces {

struct Holding {
  int rank = 0;
  Region region;
};

struct Tensor {
  std::int64_t element_bytes;
  std::vector<Holding> holdings;
};

// For each tensor, the ranks that write what they hold: one for each region that is not empty, so
// that all write about equally much.
std::vector<std::vector<int>> choose_writers(std::span<const Tensor> tensors);

// Whether `regions` are the cells of a grid over `shape`, which has each element once. The regions
// of any layout are, and unlike an arbitrary tiling this is quick to check.
bool is_grid(const Shape& shape, std::span<const Region> regions);

// A box of elements, to be copied from a piece to a rank's local tensor.
struct Read {
  Interval span;  // The elements of the piece from the box's first to its last.
  Shape shape;
  Shape place;  // This is the index of the box's first element in the local tensor.
};

// What `wanted` needs of the piece `stored`, in spans of at most `longest` elements.
std::vector<Read> plan_reads(const Region& stored, const Region& wanted, std::int64_t longest);

}  // namespace shardwise::pieces
