#pragma once

// Random DTensors. A draw takes one *key* from torch's generator, and each element is a function of
// the key and its global position. So a seed gives one tensor on any layout and number of ranks,
// and whatever saves and restores torch's generator, such as recomputation, works unchanged.

#include <cstdint>
#include <optional>

#include <ATen/core/Generator.h>
#include <ATen/core/Tensor.h>

#include "shardwise/dtensor/device_mesh.h"
#include "shardwise/kernels/random.h"

namespace shardwise::dtensor {

using OptionalGenerator = std::optional<at::Generator>;

// All ranks get the first rank's key, in case they were seeded differently. Collective.
std::uint64_t draw_key(const DeviceMesh& mesh, const OptionalGenerator& generator);

// Fills `dtensor` from `distribution`. Collective.
void fill_random(const at::Tensor& dtensor, kernels::Distribution distribution,
                 const OptionalGenerator& generator);
// Fills `dtensor` from the `count` integers that start at `low`; a count of 0 stands for 2^64.
void fill_random(const at::Tensor& dtensor, std::int64_t low, std::uint64_t count,
                 const OptionalGenerator& generator);

// Fills a plain CPU matrix with a part of a random tensor: each row with the numbers from its entry
// of `firsts` on, which is an index of the flattened whole. This is not collective.
void fill_random_rows(const at::Tensor& matrix, const at::Tensor& firsts, std::uint64_t key,
                      kernels::Distribution distribution);

// While it lives, `generator` gives all ranks the same numbers: for a random op that runs whole.
class CommonSeed {
 public:
  CommonSeed(const DeviceMesh& mesh, const OptionalGenerator& generator);
  CommonSeed(const CommonSeed&) = delete;
  CommonSeed& operator=(const CommonSeed&) = delete;
  ~CommonSeed() { generator_.set_state(state_); }

 private:
  at::Generator generator_;
  at::Tensor state_;
};

}  // namespace shardwise::dtensor
