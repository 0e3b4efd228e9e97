#pragma once

#include <optional>

#include <c10/core/ScalarType.h>

namespace shardwise::fsdp {

struct MixedPrecisionPolicy {
  // What forward and backward see of the floating-point weights. The shards keep their own dtype.
  std::optional<c10::ScalarType> param_dtype{};
  // What gradients are summed in; by default the dtype that they were computed in.
  std::optional<c10::ScalarType> reduce_dtype{};
};

struct Options {
  // Give up private copies of the whole weights between forward and backward.
  bool reshard_after_forward = true;
  MixedPrecisionPolicy precision{};
  // Whether the shards lie side by side in shared memory. By default they do wherever they can.
  std::optional<bool> pooled{};
};

}  // namespace shardwise::fsdp
