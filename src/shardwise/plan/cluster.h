#pragma once

#include <algorithm>
#include <cstdint>

namespace shardwise::planner {

// What one rank achieves in a second, while the others of its host do the same.
struct Rates {
  double product = 1;         // Floating-point operations in large products.
  double frozen_product = 1;  // The same with a frozen weight, which may be quantised.
  double attention = 1;       // The same in attention.
  double weight_bytes = 1;    // Bytes of a weight that a product takes in, beside its arithmetic.
  double memory_bytes = 1;    // Bytes that elementwise operators read and write.
  double random_bytes = 1;    // Bytes of the masks that dropout draws.
  double operators = 1;       // Calls from Python that do next to nothing.
  double offload_bytes = 1;   // Bytes that leave memory, or come back.
};

struct Link {
  double bandwidth = 1;  // Bytes a second that each rank sends.
  double latency = 0;
};

struct Speeds {
  Rates rates{};
  Link within_host{};
  Link between_hosts{};
};

struct Cluster {
  std::int64_t hosts = 1;
  std::int64_t ranks_per_host = 1;
  bool is_accelerator = false;
  double memory = 0;  // Of each accelerator, or of each host if the ranks are on CPUs.
  // What the processes take of that by themselves: all together, and each besides.
  double shared_bytes = 0;
  double rank_bytes = 0;
  Speeds speeds{};
  // These are never measured, and choose the microbatch, so that a run repeats bit for bit.
  Speeds nominal_speeds{};

  std::int64_t ranks() const { return hosts * ranks_per_host; }
};

// Ranks that communicate, which are `stride` apart.
struct Group {
  std::int64_t size = 1;
  std::int64_t stride = 1;

  bool spans_hosts(const Cluster& cluster) const {
    return size > 1 && cluster.hosts > 1 && cluster.ranks_per_host % (size * stride) != 0;
  }

  // A ring leaves a host through the links of all its members there.
  Link link(const Cluster& cluster) const {
    const Speeds& speeds = cluster.speeds;
    if (!spans_hosts(cluster)) return speeds.within_host;
    const auto members = std::max<std::int64_t>(cluster.ranks_per_host / stride, 1);
    const double bandwidth = static_cast<double>(members) * speeds.between_hosts.bandwidth;
    return {std::min(bandwidth, speeds.within_host.bandwidth), speeds.between_hosts.latency};
  }
};

}  // namespace shardwise::planner
