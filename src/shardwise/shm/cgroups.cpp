#include "shardwise/shm/cgroups.h"

#include <algorithm>
#include <cstdint>
#include <fstream>

namespace shardwise::shm {

namespace fs = std::filesystem;

std::optional<std::size_t> number_in(const fs::path& path, const std::string& key) {
  std::ifstream file(path);
  for (std::string word; word != key && file >> word;) continue;
  std::int64_t number = 0;
  return file >> number && number >= 0 ? std::optional<std::size_t>(number) : std::nullopt;
}

std::vector<fs::path> enclosing_cgroups(const fs::path& root, const std::string& controller) {
  std::ifstream file(root / "proc/self/cgroup");
  std::vector<fs::path> folders;
  // A line is like "3:cpu,cpuacct:/job/task".
  for (std::string line; folders.empty() && std::getline(file, line);) {
    const std::size_t first = line.find(':') + 1;
    const std::size_t stop = line.find(":/", first);
    if (stop == std::string::npos) continue;
    const std::string listed = "," + line.substr(first, stop - first) + ",";
    if (listed.find("," + controller + ",") == std::string::npos) continue;
    // A container may see its cgroup's full name, and only the end of it mounted.
    const fs::path mount = root / "sys/fs/cgroup" / controller;
    for (fs::path name = line.substr(stop + 2); !name.empty(); name = name.parent_path()) {
      folders.push_back(mount / name);
    }
    folders.push_back(mount);
  }
  return folders;
}

std::optional<double> cpu_quota(const fs::path& root) {
  std::optional<double> cores;
  const auto narrow = [&](std::optional<std::size_t> quota, std::optional<std::size_t> period) {
    if (!quota || !period) return;
    const double allowed = static_cast<double>(*quota) / static_cast<double>(*period);
    cores = std::min(cores.value_or(allowed), allowed);
  };
  for (const fs::path& folder : enclosing_cgroups(root, "")) {
    std::size_t quota = 0;
    std::size_t period = 0;
    if (std::ifstream file(folder / "cpu.max"); file >> quota >> period) narrow(quota, period);
  }
  for (const fs::path& folder : enclosing_cgroups(root, "cpu")) {
    narrow(number_in(folder / "cpu.cfs_quota_us"), number_in(folder / "cpu.cfs_period_us"));
  }
  return cores;
}

}  // namespace shardwise::shm
