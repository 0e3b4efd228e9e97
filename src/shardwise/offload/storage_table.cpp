#include "shardwise/offload/storage_table.h"

#include <chrono>

#include <c10/core/StreamGuard.h>
#include <c10/util/ScopeExit.h>

#include "shardwise/device/streams.h"

namespace shardwise::offload {
namespace {

using enum Entry::State;

bool is_only_reference(const c10::Storage& storage) {
  // Once Python has seen a storage, torch keeps its Python object, which counts as a reference.
  return storage.use_count() == 1 ||
         (storage.use_count() == 2 &&
          storage.unsafeGetStorageImpl()->pyobj_slot()->has_unique_reference());
}

auto timed_into(double& seconds) {
  return c10::make_scope_exit([&seconds, start = std::chrono::steady_clock::now()] {
    seconds += std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count();
  });
}

}  // namespace

StorageTable::StorageTable(std::int64_t budget, std::unique_ptr<Tier> tier)
    : budget_(budget), tier_(std::move(tier)) {}

template <class Change>
void StorageTable::update(Entry& entry, Change change) {
  count(entry, -1);
  const auto recount = c10::make_scope_exit([&] { count(entry, +1); });
  change();
}

void StorageTable::count(Entry& entry, int sign) {
  const std::int64_t bytes = sign * entry.bytes;
  const auto list = [&](auto& queue, auto key) {
    sign > 0 ? static_cast<void>(queue.emplace(key, &entry)) : static_cast<void>(queue.erase(key));
  };
  switch (entry.state) {
    case kHeld:
      list(held_entries_.entries, entry.first_save);
      if (entry.is_computed) held_ += bytes;
      break;
    case kInUse:
      list(used_entries_.entries, entry.first_save);
      resident_ += bytes;
      break;
    case kIdle:
      list(idle_, entry.urgency());
      list(unwritten_, entry.urgency());
      resident_ += bytes;
      break;
    case kLeaving:
      list(leaving_, entry.urgency());
      [[fallthrough]];
    case kFetched:
      list(idle_, entry.urgency());
      resident_ += bytes;
      droppable_ += bytes;
      break;
    case kAway:
      list(absent_, entry.urgency());
      away_ += bytes;
      break;
  }
}

Entry& StorageTable::acquire(const c10::Storage& storage, bool is_computed) {
  Entry*& known = in_memory_[storage.unsafeGetStorageImpl()];
  if (known == nullptr) {
    known = &entries_[saves_];
    known->bytes = static_cast<std::int64_t>(storage.nbytes());
    known->storage = storage;
    known->is_computed = is_computed;
    known->first_save = saves_;
    count(*known, +1);
  }
  Entry& entry = *known;
  touch(entry, entry.uses_to_come + 1);
  entry.last_save = saves_++;
  ++entry.handles;
  return entry;
}

void StorageTable::release(Entry& entry) {
  if (--entry.handles > 0) return;
  count(entry, -1);
  in_memory_.erase(entry.storage.unsafeGetStorageImpl());
  const auto timer = timed_into(traffic.stall_seconds);
  entry.copy.reset();
  entries_.extract(entry.first_save);
}

c10::Storage StorageTable::check_out(Entry& entry) {
  if (entry.state == kAway) {
    make_room(entry.bytes);
    fetch(entry);
  }
  if (entry.state == kFetched) wait(entry);
  touch(entry, entry.uses_to_come - 1);
  return entry.storage;
}

// Whoever has the storage may write to it, so its copy is good no longer.
void StorageTable::touch(Entry& entry, int uses_to_come) {
  update(entry, [&] {
    if (entry.copy) {
      const auto timer = timed_into(traffic.stall_seconds);
      entry.copy.reset();
    }
    if (entry.is_idle()) entry.state = kInUse;
    entry.uses_to_come = std::max(uses_to_come, 0);
    entry.stream = current_stream(entry.storage.device());
  });
}

std::vector<Entry*> StorageTable::SharedEntries::find_let_go() {
  constexpr std::size_t kSample = 128;
  bool is_worth_all = entries.size() <= 4 * kSample;
  auto older = entries.lower_bound(next_in_turn);
  for (std::size_t i = 0; i < kSample && !is_worth_all; ++i, ++older) {
    if (older == entries.end()) older = entries.begin();
    is_worth_all = is_only_reference(older->second->storage);
    next_in_turn = older->first + 1;
  }
  std::vector<Entry*> found;
  const auto first = is_worth_all ? entries.begin() : std::prev(entries.end(), kSample);
  for (auto one = first; one != entries.end(); ++one) {
    if (is_only_reference(one->second->storage)) found.push_back(one->second);
  }
  return found;
}

void StorageTable::collect(const std::function<void(const Entry&)>& on_idle) {
  for (SharedEntries* shared : {&held_entries_, &used_entries_}) {
    for (Entry* entry : shared->find_let_go()) {
      update(*entry, [&] {
        entry->state = kIdle;
        // Its holder may have resized it.
        entry->bytes = static_cast<std::int64_t>(entry->storage.nbytes());
      });
      on_idle(*entry);
    }
  }
}

void StorageTable::start_writing(Entry& entry) {
  if (entry.state != kIdle) return;
  const c10::OptionalStreamGuard guard(entry.stream);
  update(entry, [&] {
    entry.copy = tier_->start_writing(entry.storage);
    entry.state = kLeaving;
  });
  traffic.written += entry.bytes;
}

void StorageTable::drop(Entry& entry) {
  if (!entry.is_idle()) return;
  // A weak reference may have brought it back to a holder.
  if (!is_only_reference(entry.storage)) {
    touch(entry, entry.uses_to_come);
    return;
  }
  start_writing(entry);
  wait(entry);
  free_memory(entry);
}

void StorageTable::start_fetching(Entry& entry) {
  if (entry.state == kAway && entry.bytes <= room()) fetch(entry);
}

void StorageTable::fetch(Entry& entry) {
  const c10::OptionalStreamGuard guard(entry.stream);
  update(entry, [&] {
    entry.storage = entry.copy->start_reading();
    entry.state = kFetched;
  });
  in_memory_.emplace(entry.storage.unsafeGetStorageImpl(), &entry);
  traffic.read += entry.bytes;
}

// After a failure the entry is as it was before the transfer.
void StorageTable::wait(Entry& entry) {
  const auto timer = timed_into(traffic.stall_seconds);
  try {
    entry.copy->wait();
  } catch (...) {
    if (entry.state == kFetched) {
      free_memory(entry);
    } else {
      update(entry, [&] {
        entry.copy.reset();
        entry.state = kIdle;
      });
    }
    throw;
  }
}

void StorageTable::free_memory(Entry& entry) {
  in_memory_.erase(entry.storage.unsafeGetStorageImpl());
  update(entry, [&] { entry.state = kAway; });
  // This comes last, since it may run Python's finalizers, and they may release entries.
  std::exchange(entry.storage, {});
}

void StorageTable::drop_written() {
  while (!leaving_.empty() && leaving_.begin()->second->copy->is_over()) {
    drop(*leaving_.begin()->second);
  }
}

void StorageTable::make_room(std::int64_t bytes) {
  while (room() < bytes && !idle_.empty()) drop(*idle_.begin()->second);
}

void StorageTable::write_ahead(std::int64_t bytes) {
  while (room() + droppable_ < bytes && !unwritten_.empty()) {
    start_writing(*unwritten_.begin()->second);
  }
}

void StorageTable::fetch_ahead(std::int64_t bytes) {
  while (!absent_.empty()) {
    Entry& entry = *absent_.rbegin()->second;
    if (entry.uses_to_come == 0 || room() < entry.bytes + bytes) return;
    fetch(entry);
  }
}

}  // namespace shardwise::offload
