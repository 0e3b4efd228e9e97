#include <optional>
#include <utility>

#include <ATen/core/LegacyTypeDispatch.h>
#include <ATen/ops/empty.h>

#include "shardwise/device/memory.h"
#include "shardwise/device/streams.h"
#include "shardwise/offload/bandwidth_meter.h"
#include "shardwise/offload/tier.h"

namespace shardwise::offload {
namespace {

// These ops are no part of the model: neither autograd nor a dispatch mode may see them.
struct Unobserved {
  at::AutoDispatchBelowADInplaceOrView below_autograd;
  c10::impl::ExcludeDispatchKeyGuard no_modes{c10::python_ks};
};

class HostTier final : public Tier {
 public:
  explicit HostTier(c10::Device device) : device(device), side(device) {}

  std::unique_ptr<Copy> start_writing(const c10::Storage& storage) override;
  plan::Bandwidth bandwidth() const override { return meter.bandwidth(); }

  c10::Device device;
  SideStream side;
  BandwidthMeter meter;
};

// It is the host that waits, not the computation's stream. The device still has its queue to work
// on, the wait can be measured, and afterwards the memory is safe on every stream.
class HostCopy final : public Copy {
 public:
  HostCopy(HostTier& tier, const c10::Storage& storage) : tier_(tier) {
    const Unobserved guard;
    const auto bytes = static_cast<std::int64_t>(storage.nbytes());
    pinned_ = pinned_bytes(bytes);
    start(Direction::kWrite, pinned_, tensor_over(storage, bytes, at::kByte));
  }

  ~HostCopy() override {
    try {
      wait();
    } catch (const std::exception&) {
      return;  // The device has failed or is shutting down, and its next call will say so.
    }
  }

  bool is_over() const override { return !transfer_ || transfer_->end.query(); }

  void wait() override {
    if (!transfer_) return;
    const Transfer transfer = std::move(*transfer_);
    transfer_.reset();
    transfer.end.synchronize();
    tier_.meter.note(transfer.direction, pinned_.nbytes(),
                     transfer.start.elapsedTime(transfer.end) / 1000);
  }

  c10::Storage start_reading() override {
    const Unobserved guard;
    const at::Tensor bytes =
        at::empty(pinned_.sizes(), at::TensorOptions(at::kByte).device(tier_.device));
    start(Direction::kRead, bytes, pinned_);
    return bytes.storage();
  }

 private:
  struct Transfer {
    Direction direction;
    c10::Event start;
    c10::Event end;
    SideWork work{};
  };

  void start(Direction direction, const at::Tensor& to, const at::Tensor& from) {
    const auto timed = [&] {
      return c10::Event(tier_.device.type(), c10::EventFlag::BACKEND_DEFAULT);
    };
    Transfer transfer{direction, timed(), timed()};
    transfer.work = tier_.side.run([&] {
      const c10::Stream side = current_stream(tier_.device);
      transfer.start.record(side);
      to.copy_(from, /*non_blocking=*/true);
      transfer.end.record(side);
    });
    transfer_ = std::move(transfer);
  }

  HostTier& tier_;
  at::Tensor pinned_;
  std::optional<Transfer> transfer_;
};

std::unique_ptr<Copy> HostTier::start_writing(const c10::Storage& storage) {
  return std::make_unique<HostCopy>(*this, storage);
}

}  // namespace

std::unique_ptr<Tier> make_host_tier(c10::Device device) {
  return std::make_unique<HostTier>(device);
}

}  // namespace shardwise::offload
