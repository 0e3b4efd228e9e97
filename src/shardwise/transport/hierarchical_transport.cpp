#include "shardwise/transport/hierarchical_transport.h"

#include <algorithm>
#include <utility>

namespace shardwise::transport {
namespace {

using Topic = Packet::Topic;

// One piece of every part makes about this many bytes, which is the most that a member has in
// transit.
constexpr std::size_t kTransitBytes = 16 * shm::kMiB;

// The same call as a step among neighbours, whose sizes the whole group has already compared.
shm::Call within_host(shm::Call call) {
  call.part_sizes = nullptr;
  return call;
}

// The packet has the size of each part, and then their bytes.
Packet pack(Inputs parts) {
  std::size_t end = parts.size() * sizeof(std::size_t);
  std::size_t bytes = end;
  for (const shm::Input part : parts) bytes += part.size();
  Packet packet(Topic::kData, bytes);
  for (std::size_t i = 0; i < parts.size(); ++i) {
    shm::copy(&packet.contents()[i * sizeof(std::size_t)], shm::bytes_of(parts[i].size()));
    shm::copy(packet.contents().data() + end, parts[i]);
    end += parts[i].size();
  }
  return packet;
}

std::vector<shm::Input> unpack(const Packet& packet, std::size_t count) {
  std::vector<shm::Input> parts;
  std::size_t end = count * sizeof(std::size_t);
  for (std::size_t i = 0; i < count; ++i) {
    const auto bytes =
        shm::read_as<std::size_t>(packet.contents().subspan(i * sizeof(std::size_t)));
    parts.emplace_back(packet.contents().subspan(std::exchange(end, end + bytes), bytes));
  }
  return parts;
}

}  // namespace

HierarchicalTransport::HierarchicalTransport(shm::StatusTable& status_table, HostTransport& host,
                                             RemotePeers& remote_peers)
    : status_table_(status_table),
      host_(host),
      remote_peers_(remote_peers),
      own_host_(status_table.members().host_of(status_table.rank())),
      piece_bytes_(shm::round_up(kTransitBytes / status_table.members().size(), 16 * shm::kPage)) {
  const shm::Membership& members = status_table.members();
  for (int index = 0; index < members.host_count(); ++index) {
    hosts_.push_back(members.members_on(index));
    proxies_.push_back(members.proxy_of(members.rank, index));
  }
  const std::vector<int>& neighbours = hosts_[own_host_];
  const auto place_of = [&](int member) {
    return static_cast<int>(std::ranges::find(neighbours, member) - neighbours.begin());
  };
  place_ = place_of(members.rank);

  std::vector<std::size_t> load(neighbours.size());
  for (int member = 0; member < members.size(); ++member) {
    if (members.is_neighbour(member)) continue;
    const int place = place_of(members.proxy_of(member, own_host_));
    if (load[place] == batches_.size()) batches_.emplace_back(neighbours.size(), kNobody);
    batches_[load[place]++][place] = member;
  }
}

template <class Send, class Finish>
void HierarchicalTransport::in_pieces(const shm::Call& call, Inputs offered, const Send& send,
                                      const Finish& finish) {
  shm::Barrier& barrier = remote_peers_.barrier();
  const shm::BufferInfo mine{.longest = std::ranges::max(offered, {}, &shm::Input::size).size()};
  std::size_t longest = 0;
  for (std::size_t start = 0; start == 0 || start < longest; start += piece_bytes_) {
    status_table_.check();
    send(start);
    barrier.round(call, mine);
    for (int member = 0; member < barrier.size(); ++member) {
      longest = std::max(longest, barrier.buffers(member).longest);
    }
    finish(start);
  }
  flush(call);
}

template <class Part>
std::vector<Part> HierarchicalTransport::pieces(std::span<const Part> parts, const Batch& members,
                                                std::size_t start) const {
  std::vector<Part> chosen;
  for (const int member : members) {
    chosen.push_back(member == kNobody ? Part{} : shm::piece(parts[member], start, piece_bytes_));
  }
  return chosen;
}

template <class Ready>
void HierarchicalTransport::wait_for(const shm::Call& call, int member, const Ready& is_ready) {
  // Those who wait for the true culprit time out first, and pass the blame on.
  shm::Watchdog watchdog(call.timeout + std::chrono::seconds(1));
  wait_until(status_table_, is_ready, [&] {
    const shm::AwaitedMember other{member, remote_peers_.status(member).for_collectives()};
    if (is_ready()) return;
    const auto failure = watchdog.check(status_table_, {other}, describe(call.header, call.label));
    if (failure) status_table_.fail(*failure);
  });
}

Packet HierarchicalTransport::await(const shm::Call& call, int member) {
  std::optional<Packet> packet;
  wait_for(call, member, [&] {
    if (!packet) packet = remote_peers_.take(member, Topic::kData);
    return packet.has_value();
  });
  return std::move(packet).value();
}

// A process may end at once after a call, and the others must still get its part.
void HierarchicalTransport::flush(const shm::Call& call) {
  const auto flush_to = [&](int member) {
    if (member == kNobody || member == status_table_.rank()) return;
    wait_for(call, member, [&] {
      return remote_peers_.backlog(member) == 0 ||
             remote_peers_.status(member).state >= shm::MemberState::kLeft;
    });
  };
  std::ranges::for_each(proxies_, flush_to);
  for (const Batch& batch : batches_) flush_to(batch[place_]);
}

void HierarchicalTransport::barrier(const shm::Call& call) {
  remote_peers_.barrier().round(call);
  flush(call);
}

void HierarchicalTransport::all_gather(const shm::Call& call, Outputs outputs, shm::Input input) {
  const auto send = [&](std::size_t start) {
    const shm::Input mine = shm::piece(input, start, piece_bytes_);
    if (mine.empty()) return;
    const Packet packet(Topic::kData, mine);
    for (const int proxy : proxies_) {
      if (proxy != status_table_.rank()) remote_peers_.send(proxy, packet);
    }
  };
  in_pieces(call, {&input, 1}, send, [&](std::size_t start) {
    host_.all_gather(within_host(call), pieces(outputs, hosts_[own_host_], start),
                     shm::piece(input, start, piece_bytes_));
    for (const Batch& batch : batches_) {
      const std::vector<shm::Output> places = pieces(outputs, batch, start);
      const Packet packet =
          places[place_].empty() ? Packet(Topic::kData, 0) : await(call, batch[place_]);
      host_.all_gather(within_host(call), places, packet.contents());
    }
  });
}

void HierarchicalTransport::all_to_all(const shm::Call& call, Outputs outputs, Inputs inputs) {
  const auto send = [&](std::size_t start) {
    for (int host = 0; host < std::ssize(hosts_); ++host) {
      if (host != own_host_)
        remote_peers_.send(proxies_[host], pack(pieces(inputs, hosts_[host], start)));
    }
  };
  in_pieces(call, inputs, send, [&](std::size_t start) {
    const std::vector<int>& neighbours = hosts_[own_host_];
    host_.all_to_all(within_host(call), pieces(outputs, neighbours, start),
                     pieces(inputs, neighbours, start));
    for (const Batch& batch : batches_) {
      const Packet packet = batch[place_] == kNobody
                                ? pack(std::vector<shm::Input>(neighbours.size()))
                                : await(call, batch[place_]);
      host_.all_to_all(within_host(call), pieces(outputs, batch, start),
                       unpack(packet, neighbours.size()));
    }
  });
}

void HierarchicalTransport::reduce_scatter(const shm::Call& call, shm::Output output, Inputs inputs,
                                           kernels::Reduction reduction) {
  // A host's sum travels in the tensor's dtype, which may be too narrow for it unless divided.
  kernels::Reduction on_host = reduction;
  (size_of(reduction.dtype) < sizeof(float) ? reduction : on_host).divisor = 1;

  const auto reduce_for = [&](const Batch& members, std::size_t start) {
    const std::vector<shm::Input> parts = pieces(inputs, members, start);
    Packet sum(Topic::kData, parts[place_].size());
    host_.reduce_scatter(within_host(call), sum.contents(), parts, on_host);
    return sum;
  };
  const auto send_nothing = [](std::size_t /*start*/) {};
  in_pieces(call, inputs, send_nothing, [&](std::size_t start) {
    for (const Batch& batch : batches_) {
      const Packet sum = reduce_for(batch, start);
      if (!sum.contents().empty()) remote_peers_.send(batch[place_], sum);
    }
    const Packet own_sum = reduce_for(hosts_[own_host_], start);
    const shm::Output result = shm::piece(output, start, piece_bytes_);
    if (result.empty()) return;
    std::vector<Packet> sums;
    std::vector<const std::byte*> operands;
    for (const int proxy : proxies_) {
      sums.push_back(proxy == status_table_.rank() ? own_sum : await(call, proxy));
      operands.push_back(sums.back().contents().data());
    }
    kernels::reduce(result.data(), operands, result.size() / size_of(reduction.dtype), reduction);
  });
}

void HierarchicalTransport::all_reduce(const shm::Call& call, shm::Output buffer,
                                       kernels::Reduction reduction) {
  Shares shares(status_table_.members().size());
  shares.cut(buffer);
  const shm::Output share = shares.outputs[status_table_.rank()];
  reduce_scatter(call, share, shares.inputs, reduction);
  all_gather(call, shares.outputs, share);
}

}  // namespace shardwise::transport
