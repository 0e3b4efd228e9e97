#include "shardwise/shm/memory_limit.h"

#include <algorithm>
#include <array>
#include <limits>

#include "shardwise/shm/bytes.h"
#include "shardwise/shm/cgroups.h"
#include "shardwise/shm/errors.h"

namespace shardwise::shm {
namespace {

namespace fs = std::filesystem;

struct CgroupVersion {
  const char* controller;
  const char* limit;
  const char* usage;
  const char* statistic_prefix;
};

constexpr std::array<CgroupVersion, 2> kVersions{
    {{"", "memory.max", "memory.current", ""},
     {"memory", "memory.limit_in_bytes", "memory.usage_in_bytes", "total_"}}};

void narrow_by_cgroups(AvailableMemory& room, const fs::path& root, const CgroupVersion& version) {
  for (const fs::path& folder : enclosing_cgroups(root, version.controller)) {
    const auto limit = number_in(folder / version.limit);
    if (!limit) continue;
    std::size_t used = number_in(folder / version.usage).value_or(0);
    for (const char* cache : {"active_file", "inactive_file"}) {
      const auto cached =
          number_in(folder / "memory.stat", std::string(version.statistic_prefix) + cache);
      used -= std::min(used, cached.value_or(0));
    }
    const std::size_t left = *limit - std::min(*limit, used);
    if (left < room.bytes) room = {left, "under its cgroup's limit of " + describe_bytes(*limit)};
  }
}

}  // namespace

AvailableMemory available_memory(const fs::path& root) {
  const auto available = number_in(root / "proc/meminfo", "MemAvailable:");
  AvailableMemory room{available ? *available * kKiB : std::numeric_limits<std::size_t>::max(),
                       "on its host"};
  for (const CgroupVersion& version : kVersions) narrow_by_cgroups(room, root, version);
  return room;
}

std::size_t total_memory(const fs::path& root) {
  const auto installed = number_in(root / "proc/meminfo", "MemTotal:");
  std::size_t total = installed ? *installed * kKiB : std::numeric_limits<std::size_t>::max();
  for (const CgroupVersion& version : kVersions) {
    for (const fs::path& folder : enclosing_cgroups(root, version.controller)) {
      total = std::min(total, number_in(folder / version.limit).value_or(total));
    }
  }
  return total;
}

void check_room_for(std::size_t bytes) {
  const AvailableMemory room = available_memory();
  const std::size_t usable = room.bytes - (room.bytes / 32);  // Page tables take memory too.
  if (bytes <= usable) return;
  raise({"cannot have " + describe_bytes(bytes) + " of shared memory for all ranks together: " +
         describe_bytes(usable) + " is free " + room.bound + "; ask for less, or free some"});
}

}  // namespace shardwise::shm
