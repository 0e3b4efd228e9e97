#pragma once

// Keeps the tensors that autograd saves under a budget of bytes on each device, by moving those
// that are needed last to another tier. Saved-tensor hooks call `save`, and `unpack` on its result.

#include <cstdint>
#include <filesystem>
#include <memory>
#include <mutex>
#include <vector>

#include <ATen/core/Tensor.h>

#include "shardwise/offload/offloader.h"
#include "shardwise/offload/saved_tensor.h"

namespace shardwise::offload {

class Session {
 public:
  // A CPU's tensors go to a file in `directory`.
  Session(std::int64_t budget, std::filesystem::path directory);

  // The result stays good after `end`, and after the session itself.
  SavedTensor save(const at::Tensor& tensor);

  // Call `begin` before one or more steps, and `end` after them, or `abandon` if one failed.
  void begin();
  void end();
  void abandon();

  // These two describe the device that has saved most.
  Stats stats();
  std::vector<Sample> timeline();

 private:
  using Offloaders = std::vector<std::pair<c10::Device, std::shared_ptr<Offloader>>>;

  std::shared_ptr<Offloader> offloader_for(c10::Device device);
  Offloaders offloaders();
  std::shared_ptr<Offloader> busiest();

  std::int64_t budget_;
  std::filesystem::path directory_;
  std::mutex mutex_;
  Offloaders offloaders_;
};

}  // namespace shardwise::offload
