#include "shardwise/shm/local_sockets.h"

#include <poll.h>
#include <sys/socket.h>
#include <sys/un.h>

#include <algorithm>
#include <array>
#include <cstring>
#include <random>
#include <utility>

#include "shardwise/shm/segment.h"
#include "shardwise/shm/watchdog.h"

namespace shardwise::shm {
namespace {

// An invitation is a socket name, which any process can list, followed by a secret.
constexpr std::size_t kTokenLength = 32;
// A member greets as soon as it has connected; a silent stranger may not hold up the group.
constexpr auto kGreetingTimeout = std::chrono::seconds(10);

struct Greeting {
  std::array<char, kTokenLength> secret;
  int rank;
};

std::string random_token() {
  std::random_device entropy;
  std::uniform_int_distribution<int> letter('a', 'z');
  std::string token(kTokenLength, ' ');
  std::ranges::generate(token, [&] { return static_cast<char>(letter(entropy)); });
  return token;
}

File open_socket() {
  return File(checked(socket(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC, 0), "open a Unix socket"));
}

// The leading zero byte puts the name in the abstract namespace, where it dies with the socket.
sockaddr_un address_of(const std::string& invitation) {
  sockaddr_un address{.sun_family = AF_UNIX, .sun_path = {}};
  const std::string name = "shardwise-" + invitation.substr(0, kTokenLength);
  name.copy(&address.sun_path[1], name.size());
  return address;
}

bool is_same_user(const File& socket) {
  ucred peer{};
  socklen_t size = sizeof peer;
  return getsockopt(socket.get(), SOL_SOCKET, SO_PEERCRED, &peer, &size) == 0 &&
         peer.uid == geteuid();
}

bool becomes_readable(const File& socket, Clock::time_point deadline) {
  pollfd request{.fd = socket.get(), .events = POLLIN, .revents = 0};
  do {
    if (poll(&request, 1, /*timeout=*/100) > 0) return true;
    check_interrupt();
  } while (Clock::now() < deadline);
  return false;
}

// A one-byte message with room for one file descriptor.
struct FileMessage {
  FileMessage() {
    header.msg_iov = &payload;
    header.msg_iovlen = 1;
    header.msg_control = control.data();
    header.msg_controllen = control.size();
  }

  char byte = 0;
  iovec payload{.iov_base = &byte, .iov_len = 1};
  alignas(cmsghdr) std::array<char, CMSG_SPACE(sizeof(int))> control{};
  msghdr header{};
};

}  // namespace

LocalSockets::LocalSockets(const Membership& members, const ShareInvitation& share)
    : job_rank_(members.job_ranks[members.rank]), timeout_(members.timeout) {
  for (const int neighbour : members.neighbours()) {
    job_ranks_.push_back(members.job_ranks[neighbour]);
  }
  if (is_first()) {
    host(share);
  } else {
    join(share(""));
  }
}

File LocalSockets::share_memory(std::size_t bytes) const {
  if (!is_first()) return receive();
  File file = create_memory_file(bytes);
  send(file);
  return file;
}

void LocalSockets::host(const ShareInvitation& share) {
  const std::string secret = random_token();
  const std::string invitation = random_token() + secret;
  const File listener = open_socket();
  const sockaddr_un address = address_of(invitation);
  checked(bind(listener.get(), reinterpret_cast<const sockaddr*>(&address), sizeof address),
          "bind a Unix socket");
  checked(listen(listener.get(), SOMAXCONN), "listen on a Unix socket");
  share(invitation);

  std::vector<int> missing(job_ranks_.begin() + 1, job_ranks_.end());
  const auto deadline = Clock::now() + timeout_;
  while (!missing.empty()) {
    if (!becomes_readable(listener, deadline)) {
      raise(Failure::of_ranks(missing, "did not join the group in time"));
    }
    File guest(checked(accept4(listener.get(), nullptr, nullptr, SOCK_CLOEXEC), "accept a rank"));
    Greeting greeting{};
    const bool invited =
        is_same_user(guest) &&
        becomes_readable(guest, std::min(deadline, Clock::now() + kGreetingTimeout)) &&
        recv(guest.get(), &greeting, sizeof greeting, 0) == ssize_t{sizeof greeting} &&
        std::ranges::equal(greeting.secret, secret);
    if (invited && std::erase(missing, greeting.rank) > 0) sockets_.push_back(std::move(guest));
  }
}

void LocalSockets::join(const std::string& invitation) {
  const File& host = sockets_.emplace_back(open_socket());
  const sockaddr_un address = address_of(invitation);
  const std::string host_name = describe_ranks({job_ranks_[0]});
  checked(TEMP_FAILURE_RETRY(
              connect(host.get(), reinterpret_cast<const sockaddr*>(&address), sizeof address)),
          "reach " + host_name + " on this host");
  if (!is_same_user(host)) raise({host_name + " runs as another user; start all ranks as one"});

  Greeting greeting{.secret = {}, .rank = job_rank_};
  invitation.copy(greeting.secret.data(), kTokenLength, kTokenLength);
  checked(::send(host.get(), &greeting, sizeof greeting, MSG_NOSIGNAL), "greet " + host_name);
}

void LocalSockets::send(const File& file) const {
  FileMessage message;
  cmsghdr* rights = CMSG_FIRSTHDR(&message.header);
  rights->cmsg_level = SOL_SOCKET;
  rights->cmsg_type = SCM_RIGHTS;
  rights->cmsg_len = CMSG_LEN(sizeof(int));
  const int descriptor = file.get();
  std::memcpy(CMSG_DATA(rights), &descriptor, sizeof descriptor);
  for (const File& socket : sockets_) {
    const ssize_t sent = sendmsg(socket.get(), &message.header, MSG_NOSIGNAL | MSG_DONTWAIT);
    if (sent < 0 && errno != EPIPE && errno != ECONNRESET) checked(sent, "pass shared memory on");
  }
}

File LocalSockets::receive() const {
  FileMessage message;
  const File& host = sockets_.front();
  if (!becomes_readable(host, Clock::now() + timeout_) ||
      recvmsg(host.get(), &message.header, MSG_CMSG_CLOEXEC) <= 0) {
    raise(Failure::of_ranks({job_ranks_[0]}, "did not send the group's shared memory"));
  }
  const cmsghdr* rights = CMSG_FIRSTHDR(&message.header);
  if (rights == nullptr) raise({"too many open files to receive shared memory; raise `ulimit -n`"});
  int descriptor = -1;
  std::memcpy(&descriptor, CMSG_DATA(rights), sizeof descriptor);
  return File(descriptor);
}

}  // namespace shardwise::shm
