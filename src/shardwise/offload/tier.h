#pragma once

// Where a device's storages go when they leave its memory.

#include <filesystem>
#include <memory>

#include <c10/core/Storage.h>

#include "shardwise/plan/residency.h"

namespace shardwise::offload {

// The bytes of one storage in a tier. It holds no reference to the storage, which must stay alive
// and unchanged until `wait` or the destructor has returned.
class Copy {
 public:
  virtual ~Copy() = default;

  // These two are about the transfer that was started last. `wait` raises if it failed.
  virtual bool is_over() const = 0;
  virtual void wait() = 0;
  // A new storage, which has the bytes after `wait`.
  virtual c10::Storage start_reading() = 0;
};

class Tier {
 public:
  virtual ~Tier() = default;

  // The copy must not outlive the tier.
  virtual std::unique_ptr<Copy> start_writing(const c10::Storage& storage) = 0;
  virtual plan::Bandwidth bandwidth() const = 0;
};

// For a CPU: an unnamed file in `directory`, opened at the first write.
std::unique_ptr<Tier> make_file_tier(std::filesystem::path directory);

// For an accelerator: pinned host memory, by way of a side stream.
std::unique_ptr<Tier> make_host_tier(c10::Device device);

}  // namespace shardwise::offload
