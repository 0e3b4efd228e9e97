#pragma once

// Decides which tensors a rank writes to a checkpoint, from what all ranks hold.

#include <cstdint>
#include <optional>
#include <span>
#include <stdexcept>
#include <string>
#include <vector>

#include "shardwise/layout/region.h"

namespace shardwise::pieces {

// A tensor as one rank holds it. Ranks that have the same name hold parts or replicas of one
// tensor.
struct LocalTensor {
  std::string name;
  std::string dtype;
  std::int64_t element_bytes = 0;
  Shape shape;  // This is the shape of the whole.
  Region region;
  // If this is false, the tensor may differ between ranks, and the first rank's is saved.
  bool is_shared = true;
  // Replicas that both have a checksum are compared by it.
  std::optional<std::uint32_t> checksum{};
};
using LocalTensors = std::vector<LocalTensor>;

// Replicas of a tensor have different values.
class ReplicaError : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

// Which of `by_rank[rank]` that rank writes, as indices in the order of its file. Throws
// std::invalid_argument if ranks disagree on the dtype or the shape of a shared tensor.
std::vector<std::size_t> tensors_to_write(std::span<const LocalTensors> by_rank, int rank);

}  // namespace shardwise::pieces
