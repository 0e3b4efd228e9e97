#include "shardwise/comm/network.h"

#include <condition_variable>
#include <map>
#include <mutex>
#include <set>
#include <thread>
#include <utility>
#include <vector>

#include <c10/util/ScopeExit.h>

#include "shardwise/transport/private_sockets.h"

namespace shardwise::comm {
namespace {

// Waits are bounded a layer above, where it is known whom to blame.
constexpr std::chrono::milliseconds kForever = std::chrono::years(10);
// A call that was done before its connection broke gets this long to return.
constexpr auto kGraceTime = std::chrono::seconds(1);
constexpr int kPacketTag = 0;
constexpr int kUnusedTag = 1;

std::vector<at::Tensor> tensors_over(shm::Input bytes) {
  return {at::from_blob(const_cast<std::byte*>(bytes.data()), {std::ssize(bytes)}, at::kByte)};
}

// Returns once the connection is closed. Gloo closes all of them when one wait times out.
void wait_in_vain(c10d::Backend& backend, int member, std::chrono::milliseconds timeout) {
  std::byte nothing{};
  auto tensors = tensors_over({&nothing, 1});
  try {
    backend.recv(tensors, member, kUnusedTag)->wait(timeout);
  } catch (const std::exception&) {
    return;
  }
}

// The calls to and from one member. When a connection breaks, Gloo ends those whose bytes have yet
// to move, but forgets those that are under way. So a thread waits for the break, and ends them.
class Connection {
 public:
  Connection(c10d::Backend& backend, int member)
      : watcher_([this, &backend, member] {
          wait_in_vain(backend, member, kForever);
          std::unique_lock lock(mutex_);
          returned_.wait_for(lock, kGraceTime, [&] { return calls_.empty(); });
          for (c10d::Work* call : calls_) call->abort();
        }) {}

  void complete(const std::function<c10::intrusive_ptr<c10d::Work>()>& start) {
    std::unique_lock lock(mutex_);
    const auto call = start();  // It throws after a break, so the watcher misses no call.
    calls_.insert(call.get());
    lock.unlock();
    const auto forget = c10::make_scope_exit([&] {
      lock.lock();
      calls_.erase(call.get());
      returned_.notify_all();
    });
    TORCH_CHECK(call->wait(kForever), "the connection broke during a transfer");
  }

 private:
  std::mutex mutex_;
  std::condition_variable returned_;
  std::set<c10d::Work*> calls_;
  std::jthread watcher_;
};

class BackendNetwork final : public transport::Network {
 public:
  explicit BackendNetwork(const std::function<c10::intrusive_ptr<c10d::Backend>()>& connect)
      : sockets_([&] { backend_ = connect(); }) {}

  void send(int member, shm::Input bytes) override {
    auto tensors = tensors_over(bytes);
    connection_to(member).complete([&] { return backend_->send(tensors, member, kPacketTag); });
  }

  void receive(int member, shm::Output bytes) override {
    auto tensors = tensors_over(bytes);
    connection_to(member).complete([&] { return backend_->recv(tensors, member, kPacketTag); });
  }

  // Gloo has no call that closes its connections, but it closes them when a wait times out.
  void close() override {
    for (int member = 0; member < backend_->getSize(); ++member) {
      if (member == backend_->getRank()) continue;
      wait_in_vain(*backend_, member, std::chrono::milliseconds(1));
    }
  }

 private:
  Connection& connection_to(int member) {
    const std::scoped_lock lock(mutex_);
    return connections_.try_emplace(member, *backend_, member).first->second;
  }

  c10::intrusive_ptr<c10d::Backend> backend_;
  transport::PrivateSockets sockets_;
  std::mutex mutex_;
  std::map<int, Connection> connections_;
};

}  // namespace

std::unique_ptr<transport::Network> connect_hosts(const BackendFactory& factory,
                                                  const c10::intrusive_ptr<c10d::Store>& store,
                                                  int rank, int size,
                                                  std::chrono::milliseconds timeout) {
  return std::make_unique<BackendNetwork>([&] { return factory(store, rank, size, timeout); });
}

}  // namespace shardwise::comm
