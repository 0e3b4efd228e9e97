#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <variant>
#include <vector>

namespace shardwise {

using Shape = std::vector<std::int64_t>;

enum class Reduction : std::uint8_t { kSum, kAvg, kMax, kMin };

std::string_view name_of(Reduction reduction);
Reduction reduction_named(std::string_view name);

// A placement says how a tensor lies along one dimension of a mesh.

// Every rank holds the same values.
struct Replicate {
  bool operator==(const Replicate&) const = default;
};

// Dimension `dim` is cut as torch.chunk cuts it: the last shards may be short or empty.
struct Shard {
  std::int64_t dim = 0;
  bool operator==(const Shard&) const = default;
};

// Dimension `dim` is first cut into `split_factor` parts, and each part is sharded.
struct StridedShard {
  std::int64_t dim = 0;
  std::int64_t split_factor = 1;
  bool operator==(const StridedShard&) const = default;
};

// The value is a reduction, not yet carried out, of what the ranks hold.
struct Partial {
  Reduction reduction = Reduction::kSum;
  bool operator==(const Partial&) const = default;
};

using Placement = std::variant<Replicate, Shard, StridedShard, Partial>;

// "R", "S(0)", "S(0,2)", "P(sum)"
std::string to_string(const Placement& placement);

// "(2, 3)"
std::string to_string(const Shape& shape);

}  // namespace shardwise
