#pragma once

#include <chrono>
#include <cstdint>
#include <optional>
#include <string>
#include <string_view>

#include "shardwise/kernels/reduce.h"

namespace shardwise::shm {

enum class CallKind : std::uint8_t {
  kBarrier,
  kBroadcast,
  kAllGather,
  kAllReduce,
  kReduceScatter,
  kAllocate,
};

// What every member must agree on for one collective. It travels on the cache line that signals
// arrival, so comparing it costs nothing.
struct Header {
  CallKind kind = CallKind::kBarrier;
  kernels::DType dtype = kernels::DType::kUInt8;
  kernels::ReduceOp op = kernels::ReduceOp::kSum;
  std::int32_t root = 0;  // As a rank of the job.
  std::uint64_t count = 0;
  std::uint64_t split = 0;  // A hash of how `count` is divided among the members.
  std::uint64_t tag = 0;    // A hash of the label.

  bool operator==(const Header&) const = default;
};

struct CallOptions {
  // Tells apart calls that look alike, such as the gradients of two equal blocks.
  std::string label{};
  std::optional<std::chrono::milliseconds> timeout{};
};

// "all_reduce(4 x float32, SUM) for the gradients of layers.1"
std::string describe(const Header& header, std::string_view label);

}  // namespace shardwise::shm
