#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "shardwise/kernels/reduce.h"
#include "shardwise/shm/membership.h"

namespace shardwise::shm {

enum class CallKind : std::uint8_t {
  kBarrier,
  kBroadcast,
  kReduce,
  kAllReduce,
  kGather,
  kAllGather,
  kScatter,
  kReduceScatter,
  kAllToAll,
  kSend,
  kReceive,
};

// The name is that of torch.distributed, such as "all_reduce" or "recv".
const char* name_of(CallKind kind);

// What every member must agree on for one collective. It travels on the cache line that signals
// arrival, so comparing it costs nothing.
struct Header {
  static constexpr std::int32_t kAnyRank = -1;

  CallKind kind = CallKind::kBarrier;
  kernels::DType dtype = kernels::DType::kUInt8;
  kernels::ReduceOp op = kernels::ReduceOp::kSum;
  bool is_leaving = false;  // The call comes from a release callback.
  std::int32_t root = 0;    // The root is a rank of the job. A message has its other end here.
  std::uint64_t count = 0;
  std::uint64_t tag = 0;  // A collective has a hash of its label here, and a message its tag.

  bool operator==(const Header&) const = default;
};

// "all_reduce(4 x float32, SUM) for the gradients of layers.1"
std::string describe(const Header& header, std::string_view label = {});

// The bytes that one member sends to each, and expects from each. Only the two ends know the size
// of a part, yet all must notice a disagreement. So each member posts a checksum, the hashes of
// what it sends less those of what it expects, and the checksums must add up to zero.
struct PartSizes {
  std::vector<std::size_t> sent;
  std::vector<std::size_t> expected;

  std::uint64_t checksum(int member) const;
  // "sending [4, 8] and expecting [4, 4] elements"
  std::string describe(kernels::DType dtype) const;
};

struct CallOptions {
  // Tells apart calls that look alike, such as the gradients of two equal blocks.
  std::string label{};
  std::optional<Duration> timeout{};
};

// One member's collective call, for as long as it runs.
struct Call {
  Header header;
  std::string_view label;
  Duration timeout;
  const PartSizes* part_sizes = nullptr;  // This is null if the header tells all sizes.
};

}  // namespace shardwise::shm
