#pragma once

// Shared memory is handed out on credit: a page that cannot be found when it is first touched kills
// the process. So a request is checked beforehand, and its pages are taken at once.

#include <cstddef>
#include <filesystem>
#include <string>

namespace shardwise::shm {

struct AvailableMemory {
  std::size_t bytes;
  std::string bound;  // This names the limit that sets `bytes`.
};

// The least of the host's available memory and what each enclosing cgroup has left, counting page
// cache as free. `root` holds proc/ and sys/.
AvailableMemory available_memory(const std::filesystem::path& root = "/");

// The least of the host's memory and each enclosing cgroup's limit, whatever is in use.
std::size_t total_memory(const std::filesystem::path& root = "/");

// Raises unless there is room for `bytes`, and a little to spare.
void check_room_for(std::size_t bytes);

}  // namespace shardwise::shm
