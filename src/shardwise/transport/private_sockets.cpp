#include "shardwise/transport/private_sockets.h"

#include <fcntl.h>
#include <pthread.h>
#include <sys/stat.h>

#include <filesystem>
#include <map>
#include <mutex>
#include <optional>
#include <set>
#include <string>
#include <utility>

#include "shardwise/shm/file.h"

namespace shardwise::transport {
namespace {

// A descriptor and its inode, since the number alone may be closed and used again.
using Socket = std::pair<int, ino_t>;

std::optional<Socket> socket_at(int descriptor) {
  struct stat facts{};
  if (fstat(descriptor, &facts) != 0 || !S_ISSOCK(facts.st_mode)) return std::nullopt;
  return Socket{descriptor, facts.st_ino};
}

std::set<Socket> open_sockets() {
  std::set<Socket> sockets;
  std::error_code ignored;
  for (const auto& entry : std::filesystem::directory_iterator("/proc/self/fd", ignored)) {
    if (const auto socket = socket_at(std::stoi(entry.path().filename()))) sockets.insert(*socket);
  }
  return sockets;
}

struct Registry {
  Registry();

  std::mutex mutex;
  std::multimap<const PrivateSockets*, Socket> sockets;
};

Registry& registry() {
  static Registry& registry = *new Registry;  // Never destroyed: a group may outlive the statics.
  return registry;
}

// The sockets are replaced rather than closed, so that their numbers stay taken.
void drop_in_child() {
  const shm::File nothing(open("/dev/null", O_RDWR | O_CLOEXEC));
  for (const auto& [owner, socket] : registry().sockets) {
    if (socket_at(socket.first) == socket) dup3(nothing.get(), socket.first, O_CLOEXEC);
  }
  registry().mutex.unlock();
}

Registry::Registry() {
  pthread_atfork([] { registry().mutex.lock(); }, [] { registry().mutex.unlock(); }, drop_in_child);
}

}  // namespace

PrivateSockets::PrivateSockets(const std::function<void()>& open) {
  const std::set<Socket> before = open_sockets();
  open();
  const std::set<Socket> after = open_sockets();
  const std::scoped_lock lock(registry().mutex);
  for (const Socket& socket : after) {
    if (before.contains(socket)) continue;
    // This serves children that skip the handlers of fork.
    fcntl(socket.first, F_SETFD, FD_CLOEXEC);
    registry().sockets.emplace(this, socket);
  }
}

PrivateSockets::~PrivateSockets() {
  const std::scoped_lock lock(registry().mutex);
  registry().sockets.erase(this);
}

}  // namespace shardwise::transport
