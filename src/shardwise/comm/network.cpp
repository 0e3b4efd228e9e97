#include "shardwise/comm/network.h"

#include <utility>
#include <vector>

#include "shardwise/shm/private_sockets.h"

namespace shardwise::comm {
namespace {

// Waits are bounded a layer above, where it is known whom to blame.
constexpr std::chrono::milliseconds kForever = std::chrono::years(10);
constexpr int kParcelTag = 0;
constexpr int kUnusedTag = 1;

std::vector<at::Tensor> tensors_over(shm::Input bytes) {
  return {at::from_blob(const_cast<std::byte*>(bytes.data()), {std::ssize(bytes)}, at::kByte)};
}

class BackendNetwork final : public shm::Network {
 public:
  explicit BackendNetwork(const std::function<c10::intrusive_ptr<c10d::Backend>()>& connect)
      : sockets_([&] { backend_ = connect(); }) {}

  void send(int member, shm::Input bytes) override {
    auto tensors = tensors_over(bytes);
    backend_->send(tensors, member, kParcelTag)->wait(kForever);
  }

  void receive(int member, shm::Output bytes) override {
    auto tensors = tensors_over(bytes);
    backend_->recv(tensors, member, kParcelTag)->wait(kForever);
  }

  // Gloo has no call for this, but closes all its connections when one wait times out.
  void close() override {
    std::byte nothing{};
    auto tensors = tensors_over({&nothing, 1});
    for (int member = 0; member < backend_->getSize(); ++member) {
      if (member == backend_->getRank()) continue;
      try {
        backend_->recv(tensors, member, kUnusedTag)->wait(std::chrono::milliseconds(1));
      } catch (const std::exception&) {
        continue;  // It has timed out, or this connection was closed already.
      }
    }
  }

 private:
  c10::intrusive_ptr<c10d::Backend> backend_;
  shm::PrivateSockets sockets_;
};

}  // namespace

std::unique_ptr<shm::Network> connect_hosts(const BackendFactory& factory,
                                            const c10::intrusive_ptr<c10d::Store>& store, int rank,
                                            int size, std::chrono::milliseconds timeout) {
  return std::make_unique<BackendNetwork>([&] { return factory(store, rank, size, timeout); });
}

}  // namespace shardwise::comm
