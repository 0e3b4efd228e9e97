#pragma once

#include <span>
#include <vector>

#include "shardwise/kernels/reduce.h"
#include "shardwise/shm/bytes.h"
#include "shardwise/shm/call.h"

namespace shardwise::transport {

using Inputs = std::span<const shm::Input>;
using Outputs = std::span<const shm::Output>;

// The patterns from which every collective is made. Lists have a *part* for each member, of any
// size. An output may be the very bytes that a member sends itself, and overlaps no other input.
class Transport {
 public:
  Transport() = default;
  Transport(const Transport&) = delete;
  Transport& operator=(const Transport&) = delete;
  virtual ~Transport() = default;

  virtual void barrier(const shm::Call& call) = 0;
  virtual void all_gather(const shm::Call& call, Outputs outputs, shm::Input input) = 0;
  virtual void all_to_all(const shm::Call& call, Outputs outputs, Inputs inputs) = 0;
  virtual void reduce_scatter(const shm::Call& call, shm::Output output, Inputs inputs,
                              kernels::Reduction reduction) = 0;
  virtual void all_reduce(const shm::Call& call, shm::Output buffer,
                          kernels::Reduction reduction) = 0;

  // The members that this one's latest round waits for. Any thread may ask.
  virtual std::vector<int> stragglers() const = 0;
};

// A buffer cut into a share for each member to reduce.
struct Shares {
  explicit Shares(int members) : inputs(members), outputs(members) {}

  void cut(shm::Output buffer) {
    const std::size_t share =
        shm::round_up(buffer.size(), inputs.size() * shm::kCacheLine) / inputs.size();
    for (std::size_t i = 0; i < inputs.size(); ++i) {
      inputs[i] = outputs[i] = shm::piece(buffer, i * share, share);
    }
  }

  std::vector<shm::Input> inputs;
  std::vector<shm::Output> outputs;
};

}  // namespace shardwise::transport
