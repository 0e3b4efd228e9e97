#include "shardwise/offload/session.h"

#include <algorithm>
#include <utility>

namespace shardwise::offload {

Session::Session(std::int64_t budget, std::filesystem::path directory)
    : budget_(budget), directory_(std::move(directory)) {
  TORCH_CHECK_VALUE(budget >= 0, "an activation budget cannot be negative, got ", budget);
}

SavedTensor Session::save(const at::Tensor& tensor) {
  const c10::Storage storage = offloadable_storage(tensor);
  if (!storage) return SavedTensor(tensor);
  return {tensor, offloader_for(storage.device())->save(storage, is_computed(tensor))};
}

void Session::begin() {
  for (const auto& [device, offloader] : offloaders()) offloader->begin();
}

void Session::end() {
  try {
    for (const auto& [device, offloader] : offloaders()) offloader->end();
  } catch (...) {
    abandon();
    throw;
  }
}

void Session::abandon() {
  for (const auto& [device, offloader] : offloaders()) offloader->abandon();
}

Stats Session::stats() {
  const auto offloader = busiest();
  return offloader ? offloader->stats() : Stats();
}

std::vector<Sample> Session::timeline() {
  const auto offloader = busiest();
  return offloader ? offloader->timeline() : std::vector<Sample>();
}

std::shared_ptr<Offloader> Session::offloader_for(c10::Device device) {
  const std::scoped_lock lock(mutex_);
  const auto known = std::ranges::find(offloaders_, device, &Offloaders::value_type::first);
  if (known != offloaders_.end()) return known->second;
  auto tier = device.is_cpu() ? make_file_tier(directory_) : make_host_tier(device);
  // In a forked child the tier's thread does not exist, and cannot be joined.
  const auto destroy = [owner = shm::OwningProcess()](const Offloader* offloader) {
    if (owner.is_this_process()) delete offloader;
  };
  const std::shared_ptr<Offloader> offloader(new Offloader(budget_, std::move(tier)), destroy);
  return offloaders_.emplace_back(device, offloader).second;
}

Session::Offloaders Session::offloaders() {
  const std::scoped_lock lock(mutex_);
  return offloaders_;
}

std::shared_ptr<Offloader> Session::busiest() {
  const Offloaders all = offloaders();
  if (all.empty()) return nullptr;
  const auto saved = [](const auto& one) { return one.second->stats().saved_bytes; };
  return std::ranges::max(all, {}, saved).second;
}

}  // namespace shardwise::offload
