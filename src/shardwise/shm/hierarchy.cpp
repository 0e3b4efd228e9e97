#include "shardwise/shm/hierarchy.h"

#include <algorithm>
#include <utility>

namespace shardwise::shm {
namespace {

using Topic = Parcel::Topic;

// About the most that a member has in transit, in one piece of every part.
constexpr std::size_t kTransitBytes = 16 * kMiB;

// The same call as a step among neighbours, whose sizes the whole group has already compared.
Call within_host(Call call) {
  call.ledger = nullptr;
  return call;
}

// The size of each part, and then their bytes.
Parcel pack(Inputs parts) {
  std::size_t end = parts.size() * sizeof(std::size_t);
  std::size_t bytes = end;
  for (const Input part : parts) bytes += part.size();
  Parcel parcel(Topic::kData, bytes);
  for (std::size_t i = 0; i < parts.size(); ++i) {
    copy(&parcel.contents()[i * sizeof(std::size_t)], bytes_of(parts[i].size()));
    copy(parcel.contents().data() + end, parts[i]);
    end += parts[i].size();
  }
  return parcel;
}

std::vector<Input> unpack(const Parcel& parcel, std::size_t count) {
  std::vector<Input> parts;
  std::size_t end = count * sizeof(std::size_t);
  for (std::size_t i = 0; i < count; ++i) {
    const auto bytes = read_as<std::size_t>(parcel.contents().subspan(i * sizeof(std::size_t)));
    parts.emplace_back(parcel.contents().subspan(std::exchange(end, end + bytes), bytes));
  }
  return parts;
}

}  // namespace

Hierarchy::Hierarchy(Roster& roster, Host& host, Bridge& bridge)
    : roster_(roster),
      host_(host),
      bridge_(bridge),
      own_host_(roster.members().host_of(roster.rank())),
      piece_bytes_(round_up(kTransitBytes / roster.members().size(), 16 * kPage)) {
  const Membership& members = roster.members();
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
    if (load[place] == shifts_.size()) shifts_.emplace_back(neighbours.size(), kNobody);
    shifts_[load[place]++][place] = member;
  }
}

template <class Send, class Finish>
void Hierarchy::in_pieces(const Call& call, Inputs offered, const Send& send,
                          const Finish& finish) {
  Board& board = bridge_.board();
  const Note mine{.longest = std::ranges::max(offered, {}, &Input::size).size()};
  std::size_t longest = 0;
  for (std::size_t start = 0; start == 0 || start < longest; start += piece_bytes_) {
    roster_.check();
    send(start);
    board.round(call, mine);
    for (int member = 0; member < board.size(); ++member) {
      longest = std::max(longest, board.note(member).longest);
    }
    finish(start);
  }
  flush(call);
}

template <class Part>
std::vector<Part> Hierarchy::pieces(std::span<const Part> parts, const Shift& members,
                                    std::size_t start) const {
  std::vector<Part> chosen;
  for (const int member : members) {
    chosen.push_back(member == kNobody ? Part{} : piece(parts[member], start, piece_bytes_));
  }
  return chosen;
}

template <class Ready>
void Hierarchy::wait_for(const Call& call, int member, const Ready& is_ready) {
  // Those who wait for the true culprit time out first, and pass the blame on.
  Watch watch(call.timeout + std::chrono::seconds(1));
  wait_until(roster_, is_ready, [&] {
    const Absentee other{member, bridge_.status(member).for_collectives()};
    if (is_ready()) return;
    const auto failure = watch.look(roster_, {other}, describe(call.header, call.label));
    if (failure) roster_.fail(*failure);
  });
}

Parcel Hierarchy::await(const Call& call, int member) {
  std::optional<Parcel> parcel;
  wait_for(call, member, [&] {
    if (!parcel) parcel = bridge_.take(member, Topic::kData);
    return parcel.has_value();
  });
  return std::move(parcel).value();
}

// A process may end at once after a call, and the others must still get its part.
void Hierarchy::flush(const Call& call) {
  const auto flush_to = [&](int member) {
    if (member == kNobody || member == roster_.rank()) return;
    wait_for(call, member, [&] {
      return bridge_.backlog(member) == 0 || bridge_.status(member).presence >= Presence::kLeft;
    });
  };
  std::ranges::for_each(proxies_, flush_to);
  for (const Shift& shift : shifts_) flush_to(shift[place_]);
}

void Hierarchy::barrier(const Call& call) {
  bridge_.board().round(call);
  flush(call);
}

void Hierarchy::all_gather(const Call& call, Outputs outputs, Input input) {
  const auto send = [&](std::size_t start) {
    const Input mine = piece(input, start, piece_bytes_);
    if (mine.empty()) return;
    const Parcel parcel(Topic::kData, mine);
    for (const int proxy : proxies_) {
      if (proxy != roster_.rank()) bridge_.send(proxy, parcel);
    }
  };
  in_pieces(call, {&input, 1}, send, [&](std::size_t start) {
    host_.all_gather(within_host(call), pieces(outputs, hosts_[own_host_], start),
                     piece(input, start, piece_bytes_));
    for (const Shift& shift : shifts_) {
      const std::vector<Output> places = pieces(outputs, shift, start);
      const Parcel parcel =
          places[place_].empty() ? Parcel(Topic::kData, 0) : await(call, shift[place_]);
      host_.all_gather(within_host(call), places, parcel.contents());
    }
  });
}

void Hierarchy::all_to_all(const Call& call, Outputs outputs, Inputs inputs) {
  const auto send = [&](std::size_t start) {
    for (int host = 0; host < std::ssize(hosts_); ++host) {
      if (host != own_host_)
        bridge_.send(proxies_[host], pack(pieces(inputs, hosts_[host], start)));
    }
  };
  in_pieces(call, inputs, send, [&](std::size_t start) {
    const std::vector<int>& neighbours = hosts_[own_host_];
    host_.all_to_all(within_host(call), pieces(outputs, neighbours, start),
                     pieces(inputs, neighbours, start));
    for (const Shift& shift : shifts_) {
      const Parcel parcel = shift[place_] == kNobody ? pack(std::vector<Input>(neighbours.size()))
                                                     : await(call, shift[place_]);
      host_.all_to_all(within_host(call), pieces(outputs, shift, start),
                       unpack(parcel, neighbours.size()));
    }
  });
}

void Hierarchy::reduce_scatter(const Call& call, Output output, Inputs inputs,
                               kernels::Reduction reduction) {
  // A host's sum travels in the tensor's dtype, which may be too narrow for it unless divided.
  kernels::Reduction on_host = reduction;
  (size_of(reduction.dtype) < sizeof(float) ? reduction : on_host).divisor = 1;

  const auto reduce_for = [&](const Shift& members, std::size_t start) {
    const std::vector<Input> parts = pieces(inputs, members, start);
    Parcel sum(Topic::kData, parts[place_].size());
    host_.reduce_scatter(within_host(call), sum.contents(), parts, on_host);
    return sum;
  };
  const auto send_nothing = [](std::size_t /*start*/) {};
  in_pieces(call, inputs, send_nothing, [&](std::size_t start) {
    for (const Shift& shift : shifts_) {
      const Parcel sum = reduce_for(shift, start);
      if (!sum.contents().empty()) bridge_.send(shift[place_], sum);
    }
    const Parcel own_sum = reduce_for(hosts_[own_host_], start);
    const Output result = piece(output, start, piece_bytes_);
    if (result.empty()) return;
    std::vector<Parcel> sums;
    std::vector<const std::byte*> operands;
    for (const int proxy : proxies_) {
      sums.push_back(proxy == roster_.rank() ? own_sum : await(call, proxy));
      operands.push_back(sums.back().contents().data());
    }
    kernels::reduce(result.data(), operands, result.size() / size_of(reduction.dtype), reduction);
  });
}

void Hierarchy::all_reduce(const Call& call, Output buffer, kernels::Reduction reduction) {
  Shares shares(roster_.members().size());
  shares.cut(buffer);
  const Output share = shares.outputs[roster_.rank()];
  reduce_scatter(call, share, shares.inputs, reduction);
  all_gather(call, shares.outputs, share);
}

}  // namespace shardwise::shm
