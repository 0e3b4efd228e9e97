#include "shardwise/shm/host.h"

#include <algorithm>
#include <limits>
#include <utility>

namespace shardwise::shm {
namespace {

// Up to this size a round costs more than a copy or the arithmetic. So parts are always staged, and
// in an all-reduce every member reduces everything.
constexpr std::size_t kSmallBytes = 16 * kKiB;
// A result of this size would push itself out of the caches.
constexpr std::size_t kUncachedBytes = 16 * kMiB;
constexpr std::size_t kEverything = std::numeric_limits<std::size_t>::max();

Input part_for(Inputs offered, int place) { return offered[offered.size() == 1 ? 0 : place]; }

// The bytes from the first of `parts` to the last, which may lie in any order.
Input extent_of(Inputs parts) {
  const std::byte* first = nullptr;
  const std::byte* last = nullptr;
  for (const Input part : parts) {
    if (part.empty()) continue;
    first = first == nullptr ? part.data() : std::min(first, part.data());
    last = std::max(last, part.data() + part.size());
  }
  return {first, last};
}

}  // namespace

Host::Host(Roster& roster, const Links& links)
    : roster_(roster),
      board_(roster, links, roster.members().neighbours()),
      boxes_(links, size()),
      sources_(size()),
      staging_(size()),
      shares_(size()) {
  const Call start{{.tag = 1}, "the start of the group", roster.members().timeout};
  roster.record_call(roster.rank(), start.header, start.label);
  board_.round(start);
  roster.meet_neighbours();
}

std::size_t Host::piece_bytes(Inputs offered) const {
  return uses_lanes(offered) ? boxes_.lane_bytes() : Boxes::kOutboxBytes;
}

void Host::plan_staging(Inputs offered, std::size_t start) {
  boxes_.begin_turn();
  for (int reader = 0; reader < size(); ++reader) {
    const Input part = piece(part_for(offered, reader), start, piece_bytes(offered));
    if (uses_lanes(offered) && reader != place()) {
      staging_[reader] = {boxes_.lane(place(), reader), part.data(), part.size()};
    } else if (!uses_lanes(offered) && reader == place() && size() > 1) {
      staging_[reader] = {boxes_.outbox(place()), part.data(), part.size()};
    }
  }
}

void Host::stage() {
  for (kernels::Copy& planned : staging_) copy_together(std::exchange(planned, {}));
}

void Host::stage_offsets(Inputs offered, const Segment& segment) {
  boxes_.begin_turn();
  for (int reader = 0; reader < size(); ++reader) {
    const Input part = part_for(offered, reader);
    const std::ptrdiff_t offset = part.empty() ? 0 : part.data() - segment.data();
    copy(boxes_.lane(place(), reader), bytes_of(offset));
  }
}

// With `common`, some members have staged offsets into it.
void Host::locate(Inputs offered, std::size_t start, const Segment* common) {
  for (int owner = 0; owner < size(); ++owner) {
    const std::byte* lane = boxes_.lane(owner, place());
    if (owner == place()) {
      sources_[owner] = piece(part_for(offered, owner), start, 0).data();
    } else if (common != nullptr && !board_.note(owner).is_staged) {
      sources_[owner] = common->data() + read_as<std::ptrdiff_t>({lane, sizeof(std::ptrdiff_t)});
    } else {
      sources_[owner] = uses_lanes(offered) ? lane : boxes_.outbox(owner);
    }
  }
}

template <class Read>
void Host::exchange(const Call& call, Inputs offered, Input landing, const Read& read) {
  Note mine;
  for (int reader = 0; reader < size(); ++reader) {
    if (reader != place()) mine.longest = std::max(mine.longest, part_for(offered, reader).size());
  }
  const std::size_t limit = piece_bytes(offered);
  const std::size_t small = std::min(kSmallBytes, limit);
  const Segment* common = nullptr;
  if (std::max(mine.longest, landing.size()) > small) {
    const Input extent = extent_of(offered);
    common = Segment::containing(extent.empty() ? landing : extent);
  }
  mine.segment = common == nullptr ? 0 : common->id();
  mine.is_staged = common == nullptr || mine.longest <= small;
  if (mine.is_staged) {
    plan_staging(offered, 0);
    stage();
  } else {
    stage_offsets(offered, *common);
  }
  board_.round(call, mine);

  std::size_t longest = 0;
  int staged = 0;
  for (int owner = 0; owner < size(); ++owner) {
    const Note& note = board_.note(owner);
    if (note.segment != mine.segment) common = nullptr;
    longest = std::max(longest, note.longest);
    staged += note.is_staged ? 1 : 0;
  }

  if (common != nullptr && staged < size()) {
    locate(offered, 0, common);
    read(Stretch{0, kEverything, /*is_all_mapped=*/staged == 0});
    for (int owner = 0; owner < size(); ++owner) roster_.confirm(board_.member_at(owner));
    board_.round(call);  // Nobody may change a part until all have read it.
    return;
  }

  if (staged < size()) {
    plan_staging(offered, 0);
    stage();
    board_.round(call);
  }
  std::size_t start = 0;
  for (; start + limit < longest; start += limit) {
    locate(offered, start, nullptr);
    plan_staging(offered, start + limit);
    read(Stretch{start, limit});
    stage();
    board_.round(call);
  }
  locate(offered, start, nullptr);
  read(Stretch{start, kEverything});  // The part that a member offers itself may be longer still.
}

void Host::move(const Call& call, Outputs outputs, Inputs offered) {
  std::size_t total = 0;
  for (const Output output : outputs) total += output.size();
  exchange(call, offered, std::ranges::max(outputs, {}, &Output::size), [&](Stretch stretch) {
    const auto copy_from = [&](int owner) {
      const Output to = piece(outputs[owner], stretch.start, stretch.limit);
      return kernels::Copy{to.data(), sources_[owner], to.size()};
    };
    if (total >= kUncachedBytes) {
      for (int step = 0; step < size(); ++step) copy_uncached(copy_from((place() + step) % size()));
      return;
    }
    // A lane is refilled as it is read. Each starts with another owner, so as not to queue at one.
    kernels::Copy own = copy_from(place());
    for (int step = 1; step < size(); ++step) {
      const int owner = (place() + step) % size();
      copy_together(copy_from(owner), std::exchange(staging_[owner], {}), std::exchange(own, {}));
    }
    copy_together(own);
  });
}

void Host::all_gather(const Call& call, Outputs outputs, Input input) {
  move(call, outputs, {&input, 1});
}

void Host::all_to_all(const Call& call, Outputs outputs, Inputs inputs) {
  move(call, outputs, inputs);
}

void Host::reduce(Output output, Stretch stretch, kernels::Reduction reduction) {
  const Output result = piece(output, stretch.start, stretch.limit);
  kernels::reduce(result.data(), sources_, result.size() / size_of(reduction.dtype), reduction);
}

// The result replaces each of the mapped sources, a block at a time, while that is in the cache.
void Host::reduce_for_all(Output share, kernels::Reduction reduction) {
  constexpr std::size_t kBlock = 8 * kKiB;
  for (std::size_t start = 0; start < share.size(); start += kBlock) {
    const Output block = piece(share, start, kBlock);
    kernels::reduce(block.data(), sources_, block.size() / size_of(reduction.dtype), reduction);
    for (const std::byte*& source : sources_) {
      copy(const_cast<std::byte*>(source), block);
      source += block.size();
    }
  }
}

void Host::reduce_scatter(const Call& call, Output output, Inputs inputs,
                          kernels::Reduction reduction) {
  exchange(call, inputs, output, [&](Stretch stretch) { reduce(output, stretch, reduction); });
}

void Host::all_reduce(const Call& call, Output buffer, kernels::Reduction reduction) {
  if (buffer.size() <= kSmallBytes || size() == 1) {
    const Input whole = buffer;
    exchange(call, {&whole, 1}, {}, [&](Stretch stretch) { reduce(buffer, stretch, reduction); });
    return;
  }

  // Each member reduces its share of a piece, and hands it round while it is still in the cache.
  std::size_t limit = boxes_.lane_bytes() * size();
  while (!buffer.empty()) {
    const Output part = piece(buffer, 0, limit);
    buffer = buffer.subspan(part.size());
    shares_.cut(part);
    const Output share = shares_.outputs[place()];
    bool is_mapped = false;
    exchange(call, shares_.inputs, share, [&](Stretch stretch) {
      is_mapped = stretch.is_all_mapped;
      is_mapped ? reduce_for_all(share, reduction) : reduce(share, stretch, reduction);
    });
    if (is_mapped) {
      limit = kEverything;
    } else {
      all_gather(call, shares_.outputs, share);
    }
  }
}

}  // namespace shardwise::shm
