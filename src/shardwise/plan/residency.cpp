#include "shardwise/plan/residency.h"

#include <algorithm>
#include <limits>
#include <numeric>
#include <optional>
#include <queue>
#include <tuple>
#include <utility>

// A *gap* is a run of ticks in which a storage is not used. A sweep forward in time turns gaps into
// *absences* wherever the budget would be passed. A sweep backward then starts each fetch as early
// as there is room for it.

namespace shardwise::plan {
namespace {

using enum Action::Kind;

struct Gap {
  std::size_t storage = 0;
  std::int64_t bytes = 0;
  Interval ticks;
  bool ends_in_use = false;  // Otherwise the gap ends with the storage's life.

  std::int64_t next_use() const {
    return ends_in_use ? ticks.stop : std::numeric_limits<std::int64_t>::max();
  }
};

struct Absence {
  Gap gap;
  std::int64_t drop = 0;
  std::optional<std::int64_t> fetch{};
};

// The bytes of the budget that are unused at each tick, or less than none.
using Room = std::vector<std::int64_t>;

Room room_with_all_resident(const Trace& trace, std::int64_t budget) {
  Room room(trace.seconds.size() + 1);
  for (const Lifetime& storage : trace.storages) {
    room[storage.span.start] -= storage.bytes;
    room[storage.span.stop] += storage.bytes;
  }
  room.pop_back();
  std::partial_sum(room.begin(), room.end(), room.begin());
  for (std::size_t tick = 0; tick < room.size(); ++tick)
    room[tick] += budget - trace.reserved[tick];
  return room;
}

std::vector<Gap> gaps_by_start(const Trace& trace) {
  std::vector<Gap> gaps;
  for (std::size_t index = 0; index < trace.storages.size(); ++index) {
    const Lifetime& storage = trace.storages[index];
    std::int64_t start = storage.span.start;
    for (const Interval& use : storage.uses) {
      gaps.push_back({index, storage.bytes, {start, use.start}, /*ends_in_use=*/true});
      start = use.stop;
    }
    gaps.push_back({index, storage.bytes, {start, storage.span.stop}, /*ends_in_use=*/false});
  }
  std::erase_if(gaps, [](const Gap& gap) { return gap.ticks.size() <= 0 || gap.bytes == 0; });
  std::ranges::stable_sort(gaps, {}, [](const Gap& gap) { return gap.ticks.start; });
  return gaps;
}

// The gaps that have begun. A gap is *ripe* once a write from its start could have ended.
class Candidates {
 public:
  void add(const Gap& gap, double ripe_at) { unripe_.emplace(-ripe_at, &gap); }

  // The ripe one that is used last, or else the next to ripen. Null if there is none.
  const Gap* take(std::int64_t tick, double now) {
    for (; !unripe_.empty() && -unripe_.top().first <= now; unripe_.pop()) {
      const Gap* gap = unripe_.top().second;
      ripe_.emplace(gap->next_use(), gap);
    }
    const Gap* gap = take_open(ripe_, tick);
    return gap != nullptr ? gap : take_open(unripe_, tick);
  }

 private:
  template <class Key>
  using Heap = std::priority_queue<std::pair<Key, const Gap*>>;

  template <class Key>
  static const Gap* take_open(Heap<Key>& heap, std::int64_t tick) {
    while (!heap.empty()) {
      const Gap* gap = heap.top().second;
      heap.pop();
      if (gap->ticks.stop > tick) return gap;
    }
    return nullptr;
  }

  Heap<std::int64_t> ripe_;
  Heap<double> unripe_;
};

// Returns the absences, sorted by their drops. Adds what they free to `room`, as if each came back
// only at its gap's end.
std::vector<Absence> choose_absences(const std::vector<Gap>& gaps,
                                     const std::vector<double>& seconds, double ripening_rate,
                                     Room& room) {
  std::vector<Absence> absences;
  Candidates candidates;
  std::vector<std::int64_t> ending(room.size() + 1);
  std::int64_t away = 0;
  auto next = gaps.begin();
  for (std::int64_t tick = 0; tick < std::ssize(room); ++tick) {
    away -= ending[tick];
    for (; next != gaps.end() && next->ticks.start == tick; ++next) {
      candidates.add(*next, seconds[tick] + (static_cast<double>(next->bytes) / ripening_rate));
    }
    while (room[tick] + away < 0) {
      const Gap* gap = candidates.take(tick, seconds[tick]);
      if (gap == nullptr) break;
      absences.push_back({*gap, tick});
      away += gap->bytes;
      ending[gap->ticks.stop] += gap->bytes;
    }
    room[tick] += away;
  }
  return absences;
}

// Going back in time, a storage stays in memory from its use until the room runs out, and the one
// that is used last gives way first. If that reaches its drop, it need not leave at all.
void place_fetches(std::vector<Absence>& absences, Room& room) {
  std::vector<Absence*> returning;
  for (Absence& absence : absences) {
    if (absence.gap.ends_in_use) returning.push_back(&absence);
  }
  const std::vector<Absence*> by_drop = returning;
  std::ranges::stable_sort(returning, std::greater(),
                           [](auto* one) { return one->gap.ticks.stop; });

  // Those from `first` to `last` that have no fetch yet are in memory ahead of their use.
  auto first = returning.begin();
  auto last = returning.begin();
  auto dropped = by_drop.rbegin();
  std::int64_t early = 0;
  const auto start_fetch = [&](Absence& absence, std::int64_t tick) {
    if (absence.fetch) return;
    absence.fetch = tick;
    early -= absence.gap.bytes;
  };
  for (std::int64_t tick = std::ssize(room) - 1; tick >= 0; --tick) {
    for (; last != returning.end() && (*last)->gap.ticks.stop > tick; ++last) {
      early += (*last)->gap.bytes;
    }
    for (; first != last && early > room[tick]; ++first) start_fetch(**first, tick + 1);
    room[tick] -= early;
    for (; dropped != by_drop.rend() && (*dropped)->drop == tick; ++dropped) {
      start_fetch(**dropped, tick);
    }
  }
  std::erase_if(absences, [](const Absence& absence) { return absence.fetch == absence.drop; });
}

std::vector<Action> actions_of(const std::vector<Absence>& absences) {
  std::vector<Action> actions;
  for (const auto& [gap, drop, fetch] : absences) {
    actions.push_back({gap.ticks.start, kWrite, gap.storage});
    actions.push_back({drop, kDrop, gap.storage});
    if (!fetch) continue;
    actions.push_back({*fetch, kFetch, gap.storage});
    actions.push_back({gap.ticks.stop, kArrive, gap.storage});
  }
  std::ranges::sort(actions);
  return actions;
}

double simulate_stall(const std::vector<Action>& actions, const Trace& trace, Bandwidth bandwidth) {
  std::vector<double> transfer_ends(trace.storages.size());
  double queue_ends = 0;
  double stall = 0;
  for (const auto& [tick, kind, storage] : actions) {
    const double now = trace.seconds[tick] + stall;
    if (kind == kWrite || kind == kFetch) {
      const auto bytes = static_cast<double>(trace.storages[storage].bytes);
      queue_ends =
          std::max(queue_ends, now) + (bytes / (kind == kWrite ? bandwidth.write : bandwidth.read));
      transfer_ends[storage] = queue_ends;
    } else {
      stall += std::max(transfer_ends[storage] - now, 0.0);
    }
  }
  return stall;
}

}  // namespace

Residency plan_residency(const Trace& trace, std::int64_t budget, Bandwidth bandwidth) {
  const std::vector<Gap> gaps = gaps_by_start(trace);
  const auto draft = [&](double ripening_rate) {
    Room room = room_with_all_resident(trace, budget);
    std::vector<Absence> absences = choose_absences(gaps, trace.seconds, ripening_rate, room);
    place_fetches(absences, room);
    Residency plan{actions_of(absences)};
    plan.stall_seconds = simulate_stall(plan.actions, trace, bandwidth);
    for (std::size_t tick = 0; tick < room.size(); ++tick) {
      plan.peak = std::max(plan.peak, budget - trace.reserved[tick] - room[tick]);
    }
    return plan;
  };
  // With every gap ripe at once this is Belady's rule, which moves little but may wait for a write
  // that has only just begun. Minding ripeness may instead wait for a fetch.
  Residency frugal = draft(std::numeric_limits<double>::infinity());
  if (frugal.stall_seconds == 0) return frugal;
  Residency patient = draft(bandwidth.write);
  return patient.stall_seconds < frugal.stall_seconds ? std::move(patient) : std::move(frugal);
}

std::string to_string(std::span<const Action> actions) {
  std::string text;
  for (const auto& [tick, kind, storage] : actions) {
    if (!text.empty()) text += ' ';
    text += std::to_string(tick) + ':' + "wdfa"[static_cast<int>(kind)] + std::to_string(storage);
  }
  return text;
}

}  // namespace shardwise::plan
