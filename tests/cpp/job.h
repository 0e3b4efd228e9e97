#pragma once

// A job of communicators on any arrangement of hosts, as threads or as processes. Socket pairs
// stand in for the network.

#include <sys/socket.h>

#include <array>
#include <functional>
#include <stdexcept>
#include <string>
#include <vector>

#include "shardwise/transport/communicator.h"
#include "threads.h"

namespace shardwise::testing {

using Hosts = std::vector<int>;  // Each rank's.
// A test holds up a send by not returning from this.
using SendHook = std::function<void(int member)>;

class SocketNetwork final : public transport::Network {
 public:
  SocketNetwork(std::vector<shm::File> sockets, SendHook before_send)
      : sockets_(std::move(sockets)), before_send_(std::move(before_send)) {}

  void send(int member, shm::Input bytes) override {
    if (before_send_) before_send_(member);
    while (!bytes.empty()) {
      bytes = bytes.subspan(
          moved(::send(sockets_[member].get(), bytes.data(), bytes.size(), MSG_NOSIGNAL)));
    }
  }

  void receive(int member, shm::Output bytes) override {
    while (!bytes.empty()) {
      bytes = bytes.subspan(moved(recv(sockets_[member].get(), bytes.data(), bytes.size(), 0)));
    }
  }

  void close() override {
    for (const shm::File& socket : sockets_) shutdown(socket.get(), SHUT_RDWR);
  }

 private:
  static std::size_t moved(ssize_t result) {
    if (result <= 0) throw std::runtime_error("the connection is lost");
    return result;
  }

  std::vector<shm::File> sockets_;
  SendHook before_send_;
};

class Job {
 public:
  explicit Job(Hosts hosts) : hosts_(std::move(hosts)), sockets_(hosts_.size()) {
    for (auto& row : sockets_) row.resize(hosts_.size());
    for (int a = 0; a < size(); ++a) {
      for (int b = 0; b < a; ++b) {
        std::array<int, 2> pair{};
        shm::checked(socketpair(AF_UNIX, SOCK_STREAM, 0, pair.data()), "make sockets");
        sockets_[a][b] = shm::File(pair[0]);
        sockets_[b][a] = shm::File(pair[1]);
      }
    }
  }

  int size() const { return static_cast<int>(hosts_.size()); }

  // In a forked rank, or with -1 in its parent: others' sockets would hide their deaths.
  void keep_only(int rank) {
    for (int other = 0; other < size(); ++other) {
      if (other != rank) sockets_[other].clear();
    }
  }

  // Once for each rank.
  std::unique_ptr<transport::Communicator> join(shm::Membership members,
                                                SendHook before_send = {}) {
    members.hosts = hosts_;
    auto owned =
        std::make_unique<SocketNetwork>(std::move(sockets_[members.rank]), std::move(before_send));
    transport::Network& network = *owned;
    const std::vector<int> neighbours = members.neighbours();
    const auto share = [&](std::string invitation) {
      if (members.rank != neighbours[0]) {
        invitation.resize(kInvitationBytes);
        network.receive(neighbours[0], as_writable_bytes(std::span(invitation)));
        return invitation;
      }
      for (const int other : std::span(neighbours).subspan(1)) {
        network.send(other, as_bytes(std::span(invitation)));
      }
      return invitation;
    };
    return std::make_unique<transport::Communicator>(members, share, std::move(owned));
  }

 private:
  static constexpr std::size_t kInvitationBytes = 64;

  Hosts hosts_;
  std::vector<std::vector<shm::File>> sockets_;
};

inline void run_as_threads(const Hosts& hosts,
                           const std::function<void(transport::Communicator&)>& body,
                           shm::Duration report_after = std::chrono::minutes(1)) {
  Job job(hosts);
  run_as_ranks(job.size(), [&](shm::Membership members) {
    members.report_after = report_after;
    body(*job.join(members));
  });
}

}  // namespace shardwise::testing
