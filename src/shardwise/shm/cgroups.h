#pragma once

// Reads the limits of the container that this process is in. `root` holds proc/ and sys/.

#include <cstddef>
#include <filesystem>
#include <optional>
#include <string>
#include <vector>

namespace shardwise::shm {

// The number after the word `key`, or with no key the first word. None if it is "max" or negative.
std::optional<std::size_t> number_in(const std::filesystem::path& path,
                                     const std::string& key = {});

// The folders of this process's cgroup and of those around it. Version 2 has no `controller`.
std::vector<std::filesystem::path> enclosing_cgroups(const std::filesystem::path& root,
                                                     const std::string& controller);

// How many cores' worth of time the tightest of them allows, if any has a quota.
std::optional<double> cpu_quota(const std::filesystem::path& root = "/");

}  // namespace shardwise::shm
