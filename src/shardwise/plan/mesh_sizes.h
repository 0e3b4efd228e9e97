#pragma once

// Fits the degrees of parallelism that a recipe asks for to the ranks of a job.

#include <array>
#include <cstdint>
#include <optional>
#include <string_view>
#include <utility>

namespace shardwise {

// Each is at least 1.
struct Degrees {
  std::int64_t pipeline = 1;
  std::int64_t replicate = 1;
  std::optional<std::int64_t> shard{};  // By default it takes all ranks that the others leave.
  std::int64_t context = 1;
  std::int64_t tensor = 1;
  std::int64_t expert = 1;  // Experts are spread among the ranks of `replicate` and `shard`.
};

// The name and size of each dimension. The last one communicates most, so its ranks are neighbours.
using MeshSizes = std::array<std::pair<std::string_view, std::int64_t>, 5>;

// Throws std::invalid_argument if the degrees do not fit `ranks`, with the nearest ones that do.
MeshSizes mesh_sizes(const Degrees& degrees, int ranks);

}  // namespace shardwise
