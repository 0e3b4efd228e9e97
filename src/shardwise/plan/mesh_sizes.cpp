#include "shardwise/plan/mesh_sizes.h"

#include <algorithm>
#include <cmath>
#include <limits>
#include <numeric>
#include <stdexcept>
#include <string>
#include <vector>

#include "shardwise/layout/placement.h"

namespace shardwise {
namespace {

constexpr std::size_t kMostSuggestions = 6;

// A product that overflows becomes the largest number, which no job has.
std::int64_t saturated_product(const Shape& factors) {
  std::int64_t product = 1;
  for (const std::int64_t factor : factors) {
    if (__builtin_mul_overflow(product, factor, &product)) {
      return std::numeric_limits<std::int64_t>::max();
    }
  }
  return product;
}

// All ways to write `product` with `count` factors, in lexicographic order.
std::vector<Shape> factorizations(std::int64_t product, std::size_t count) {
  if (count == 0) return std::vector<Shape>(product == 1 ? 1 : 0);
  std::vector<Shape> all;
  for (std::int64_t first = 1; first <= product; ++first) {
    if (product % first != 0) continue;
    for (Shape& rest : factorizations(product / first, count - 1)) {
      rest.insert(rest.begin(), first);
      all.push_back(std::move(rest));
    }
  }
  return all;
}

// The layouts of `ranks` that use no other kinds of parallelism than `wanted` does, nearest first.
// Distance counts the factor by which each size is off, so half is as far as double.
std::string suggest_layouts(const MeshSizes& wanted, int ranks) {
  std::vector<MeshSizes::value_type> used;
  std::ranges::copy_if(wanted, std::back_inserter(used),
                       [](const auto& dim) { return dim.second > 1 || dim.first == "shard"; });
  std::vector<Shape> shapes = factorizations(ranks, used.size());
  std::ranges::stable_sort(shapes, {}, [&](const Shape& shape) {
    double distance = 0;
    for (std::size_t i = 0; i < shape.size(); ++i) {
      distance +=
          std::abs(std::log(static_cast<double>(shape[i]) / static_cast<double>(used[i].second)));
    }
    return distance;
  });
  shapes.resize(std::min(shapes.size(), kMostSuggestions));
  std::string text;
  for (const Shape& shape : shapes) {
    text += text.empty() ? "{" : " or {";
    for (std::size_t i = 0; i < shape.size(); ++i) {
      text.append(used[i].first).append(": ").append(std::to_string(shape[i]));
      text += i + 1 < shape.size() ? ", " : "}";
    }
  }
  return text;
}

std::string describe_product(const MeshSizes& sizes, bool is_shard_given) {
  std::string text;
  for (const auto& [name, size] : sizes) {
    text.append(text.empty() ? "parallel." : " times parallel.").append(name).append(" (");
    text.append(name == "shard" && !is_shard_given ? "auto" : std::to_string(size)).append(")");
  }
  return text;
}

void check_expert_degree(const Degrees& degrees, std::int64_t data_ranks, int ranks) {
  if (data_ranks % degrees.expert == 0) return;
  std::string divisors;
  for (const Shape& factors : factorizations(data_ranks, 2)) {
    divisors += (divisors.empty() ? "" : " or ") + std::to_string(factors[0]);
  }
  const std::int64_t fitting_ranks =
      saturated_product({ranks / data_ranks, degrees.replicate,
                         degrees.expert / std::gcd(degrees.replicate, degrees.expert)});
  throw std::invalid_argument("parallel.expert (" + std::to_string(degrees.expert) +
                              ") must divide the " + std::to_string(data_ranks) +
                              " rank(s) of parallel.replicate times parallel.shard; choose " +
                              divisors + ", or pass --nproc " + std::to_string(fitting_ranks));
}

}  // namespace

MeshSizes mesh_sizes(const Degrees& degrees, int ranks) {
  const std::int64_t others =
      saturated_product({degrees.pipeline, degrees.replicate, degrees.context, degrees.tensor});
  const std::int64_t shard = degrees.shard.value_or(std::max<std::int64_t>(ranks / others, 1));
  const MeshSizes sizes{{{"pipeline", degrees.pipeline},
                         {"replicate", degrees.replicate},
                         {"shard", shard},
                         {"context", degrees.context},
                         {"tensor", degrees.tensor}}};
  if (const std::int64_t needed = saturated_product({others, shard}); needed != ranks) {
    throw std::invalid_argument(describe_product(sizes, degrees.shard.has_value()) +
                                " must equal the number of ranks (" + std::to_string(ranks) +
                                "); pass --nproc " + std::to_string(needed) + ", or choose " +
                                suggest_layouts(sizes, ranks));
  }
  check_expert_degree(degrees, degrees.replicate * shard, ranks);
  return sizes;
}

}  // namespace shardwise
