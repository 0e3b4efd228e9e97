#include "shardwise/shm/memory_limit.h"

#include <fcntl.h>

#include <algorithm>
#include <fstream>
#include <limits>
#include <optional>

#include "shardwise/shm/bytes.h"

namespace shardwise::shm {
namespace {

namespace fs = std::filesystem;

struct CgroupVersion {
  const char* controller;  // As /proc/self/cgroup lists it.
  const char* mount;
  const char* limit;
  const char* usage;
  std::string statistic_prefix;
};

// The number after the word `key`, or with no key the first word. None if it is "max".
std::optional<std::size_t> number_in(const fs::path& path, const std::string& key = {}) {
  std::ifstream file(path);
  for (std::string word; word != key && file >> word;) continue;
  std::size_t number = 0;
  return file >> number ? std::optional(number) : std::nullopt;
}

std::optional<fs::path> own_cgroup(const fs::path& root, const std::string& controller) {
  std::ifstream file(root / "proc/self/cgroup");
  const std::string marker = ":" + controller + ":/";
  for (std::string line; std::getline(file, line);) {
    const std::size_t found = line.find(marker);
    if (found != std::string::npos) return line.substr(found + marker.size());
  }
  return std::nullopt;
}

void narrow_by_cgroups(AvailableMemory& room, const fs::path& root, const CgroupVersion& version) {
  std::optional<fs::path> cgroup = own_cgroup(root, version.controller);
  // A container may see its cgroup's full name, and only the end of it mounted.
  for (; cgroup; cgroup = cgroup->empty() ? std::nullopt : std::optional(cgroup->parent_path())) {
    const fs::path folder = root / version.mount / *cgroup;
    const auto limit = number_in(folder / version.limit);
    if (!limit) continue;
    std::size_t used = number_in(folder / version.usage).value_or(0);
    for (const char* cache : {"active_file", "inactive_file"}) {
      const auto cached = number_in(folder / "memory.stat", version.statistic_prefix + cache);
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
  narrow_by_cgroups(room, root, {"", "sys/fs/cgroup", "memory.max", "memory.current", ""});
  narrow_by_cgroups(room, root,
                    {"memory", "sys/fs/cgroup/memory", "memory.limit_in_bytes",
                     "memory.usage_in_bytes", "total_"});
  return room;
}

void check_room_for(std::size_t bytes) {
  const AvailableMemory room = available_memory();
  const std::size_t usable = room.bytes - (room.bytes / 32);  // Page tables take memory too.
  if (bytes <= usable) return;
  raise({"cannot have " + describe_bytes(bytes) + " of shared memory for all ranks together: " +
         describe_bytes(usable) + " is free " + room.bound + "; ask for less, or free some"});
}

void commit(const File& file, std::size_t offset, std::size_t bytes) {
  // The pages are taken in steps, since a signal undoes a whole call.
  constexpr std::size_t kStep = 16 * kMiB;
  for (std::size_t done = 0; done < bytes; done += kStep) {
    const auto length = static_cast<off_t>(std::min(kStep, bytes - done));
    checked(TEMP_FAILURE_RETRY(fallocate(file.get(), 0, static_cast<off_t>(offset + done), length)),
            "take " + describe_bytes(bytes) + " of shared memory");
  }
}

}  // namespace shardwise::shm
