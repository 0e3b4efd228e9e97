#include "shardwise/transport/host_transport.h"

#include <algorithm>
#include <limits>
#include <utility>

namespace shardwise::transport {
namespace {

// Up to this size a round costs more than a copy or the arithmetic. So parts are always staged, and
// in an all-reduce every member reduces everything.
constexpr std::size_t kSmallBytes = 16 * shm::kKiB;
// A result of this size would push itself out of the caches.
constexpr std::size_t kUncachedBytes = 16 * shm::kMiB;
constexpr std::size_t kEverything = std::numeric_limits<std::size_t>::max();

shm::Input part_for(Inputs offered, int place) { return offered[offered.size() == 1 ? 0 : place]; }

// The bytes from the first of `parts` to the last, which may lie in any order.
shm::Input extent_of(Inputs parts) {
  const std::byte* first = nullptr;
  const std::byte* last = nullptr;
  for (const shm::Input part : parts) {
    if (part.empty()) continue;
    first = first == nullptr ? part.data() : std::min(first, part.data());
    last = std::max(last, part.data() + part.size());
  }
  return {first, last};
}

}  // namespace

HostTransport::HostTransport(shm::StatusTable& status_table, const shm::LocalSockets& sockets)
    : status_table_(status_table),
      barrier_(status_table, sockets, status_table.members().neighbours()),
      staging_buffers_(sockets, size()),
      sources_(size()),
      staging_(size()),
      shares_(size()) {
  const shm::Call start{{.tag = 1}, "the start of the group", status_table.members().timeout};
  status_table.record_call(status_table.rank(), start.header, start.label);
  barrier_.round(start);
  status_table.meet_neighbours();
}

std::size_t HostTransport::piece_bytes(Inputs offered) const {
  return uses_pair_buffers(offered) ? staging_buffers_.pair_buffer_bytes()
                                    : shm::StagingBuffers::kOutboxBytes;
}

void HostTransport::plan_staging(Inputs offered, std::size_t start) {
  staging_buffers_.begin_turn();
  for (int reader = 0; reader < size(); ++reader) {
    const shm::Input part = shm::piece(part_for(offered, reader), start, piece_bytes(offered));
    if (uses_pair_buffers(offered) && reader != place()) {
      staging_[reader] = {staging_buffers_.pair_buffer(place(), reader), part.data(), part.size()};
    } else if (!uses_pair_buffers(offered) && reader == place() && size() > 1) {
      staging_[reader] = {staging_buffers_.outbox(place()), part.data(), part.size()};
    }
  }
}

void HostTransport::stage() {
  for (kernels::Copy& planned : staging_) copy_together(std::exchange(planned, {}));
}

void HostTransport::stage_offsets(Inputs offered, const shm::Segment& segment) {
  staging_buffers_.begin_turn();
  for (int reader = 0; reader < size(); ++reader) {
    const shm::Input part = part_for(offered, reader);
    const std::ptrdiff_t offset = part.empty() ? 0 : part.data() - segment.data();
    shm::copy(staging_buffers_.pair_buffer(place(), reader), shm::bytes_of(offset));
  }
}

// Points `sources_` at each member's part. If `common` is given, some members have staged offsets
// into it in place of their bytes.
void HostTransport::locate(Inputs offered, std::size_t start, const shm::Segment* common) {
  for (int owner = 0; owner < size(); ++owner) {
    const std::byte* pair_buffer = staging_buffers_.pair_buffer(owner, place());
    if (owner == place()) {
      sources_[owner] = shm::piece(part_for(offered, owner), start, 0).data();
    } else if (common != nullptr && !barrier_.buffers(owner).is_staged) {
      sources_[owner] =
          common->data() + shm::read_as<std::ptrdiff_t>({pair_buffer, sizeof(std::ptrdiff_t)});
    } else {
      sources_[owner] = uses_pair_buffers(offered) ? pair_buffer : staging_buffers_.outbox(owner);
    }
  }
}

template <class Read>
void HostTransport::exchange(const shm::Call& call, Inputs offered, shm::Input destination,
                             const Read& read) {
  shm::BufferInfo mine;
  for (int reader = 0; reader < size(); ++reader) {
    if (reader != place()) mine.longest = std::max(mine.longest, part_for(offered, reader).size());
  }
  const std::size_t limit = piece_bytes(offered);
  const std::size_t small = std::min(kSmallBytes, limit);
  const shm::Segment* common = nullptr;
  if (std::max(mine.longest, destination.size()) > small) {
    const shm::Input extent = extent_of(offered);
    common = shm::Segment::containing(extent.empty() ? destination : extent);
  }
  mine.segment = common == nullptr ? 0 : common->id();
  mine.is_staged = common == nullptr || mine.longest <= small;
  if (mine.is_staged) {
    plan_staging(offered, 0);
    stage();
  } else {
    stage_offsets(offered, *common);
  }
  barrier_.round(call, mine);

  std::size_t longest = 0;
  int staged = 0;
  for (int owner = 0; owner < size(); ++owner) {
    const shm::BufferInfo& buffers = barrier_.buffers(owner);
    if (buffers.segment != mine.segment) common = nullptr;
    longest = std::max(longest, buffers.longest);
    staged += buffers.is_staged ? 1 : 0;
  }

  if (common != nullptr && staged < size()) {
    locate(offered, 0, common);
    read(Range{0, kEverything, /*is_all_mapped=*/staged == 0});
    for (int owner = 0; owner < size(); ++owner) status_table_.confirm(barrier_.member_at(owner));
    barrier_.round(call);  // Nobody may change a part until all have read it.
    return;
  }

  if (staged < size()) {
    plan_staging(offered, 0);
    stage();
    barrier_.round(call);
  }
  std::size_t start = 0;
  for (; start + limit < longest; start += limit) {
    locate(offered, start, nullptr);
    plan_staging(offered, start + limit);
    read(Range{start, limit});
    stage();
    barrier_.round(call);
  }
  locate(offered, start, nullptr);
  read(Range{start, kEverything});  // The part that a member offers itself may be longer still.
}

void HostTransport::move(const shm::Call& call, Outputs outputs, Inputs offered) {
  std::size_t total = 0;
  for (const shm::Output output : outputs) total += output.size();
  exchange(call, offered, std::ranges::max(outputs, {}, &shm::Output::size), [&](Range range) {
    const auto copy_from = [&](int owner) {
      const shm::Output to = shm::piece(outputs[owner], range.start, range.limit);
      return kernels::Copy{to.data(), sources_[owner], to.size()};
    };
    if (total >= kUncachedBytes) {
      for (int step = 0; step < size(); ++step) copy_uncached(copy_from((place() + step) % size()));
      return;
    }
    // A pair's buffer is refilled as it is read. Each member starts with another owner, so that
    // they do not queue at one.
    kernels::Copy own = copy_from(place());
    for (int step = 1; step < size(); ++step) {
      const int owner = (place() + step) % size();
      copy_together(copy_from(owner), std::exchange(staging_[owner], {}), std::exchange(own, {}));
    }
    copy_together(own);
  });
}

void HostTransport::all_gather(const shm::Call& call, Outputs outputs, shm::Input input) {
  move(call, outputs, {&input, 1});
}

void HostTransport::all_to_all(const shm::Call& call, Outputs outputs, Inputs inputs) {
  move(call, outputs, inputs);
}

void HostTransport::reduce(shm::Output output, Range range, kernels::Reduction reduction) {
  const shm::Output result = shm::piece(output, range.start, range.limit);
  kernels::reduce(result.data(), sources_, result.size() / size_of(reduction.dtype), reduction);
}

// The result replaces each of the mapped sources, a block at a time, while that is in the cache.
void HostTransport::reduce_for_all(shm::Output share, kernels::Reduction reduction) {
  constexpr std::size_t kBlock = 8 * shm::kKiB;
  for (std::size_t start = 0; start < share.size(); start += kBlock) {
    const shm::Output block = shm::piece(share, start, kBlock);
    kernels::reduce(block.data(), sources_, block.size() / size_of(reduction.dtype), reduction);
    for (const std::byte*& source : sources_) {
      shm::copy(const_cast<std::byte*>(source), block);
      source += block.size();
    }
  }
}

void HostTransport::reduce_scatter(const shm::Call& call, shm::Output output, Inputs inputs,
                                   kernels::Reduction reduction) {
  exchange(call, inputs, output, [&](Range range) { reduce(output, range, reduction); });
}

void HostTransport::all_reduce(const shm::Call& call, shm::Output buffer,
                               kernels::Reduction reduction) {
  if (buffer.size() <= kSmallBytes || size() == 1) {
    const shm::Input whole = buffer;
    exchange(call, {&whole, 1}, {}, [&](Range range) { reduce(buffer, range, reduction); });
    return;
  }

  // Each member reduces its share of a piece, and hands it round while it is still in the cache.
  std::size_t limit = staging_buffers_.pair_buffer_bytes() * size();
  while (!buffer.empty()) {
    const shm::Output part = shm::piece(buffer, 0, limit);
    buffer = buffer.subspan(part.size());
    shares_.cut(part);
    const shm::Output share = shares_.outputs[place()];
    bool is_mapped = false;
    exchange(call, shares_.inputs, share, [&](Range range) {
      is_mapped = range.is_all_mapped;
      is_mapped ? reduce_for_all(share, reduction) : reduce(share, range, reduction);
    });
    if (is_mapped) {
      limit = kEverything;
    } else {
      all_gather(call, shares_.outputs, share);
    }
  }
}

}  // namespace shardwise::transport
