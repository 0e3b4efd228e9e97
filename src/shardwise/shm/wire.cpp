#include "shardwise/shm/wire.h"

#include <pthread.h>

#include <array>
#include <exception>
#include <utility>

namespace shardwise::shm {
namespace {

// A parcel travels as a frame of this size, which starts with its envelope, and then its overhang.
constexpr std::size_t kFrame = 2 * kKiB;

}  // namespace

Parcel::Parcel(Topic topic, std::size_t bytes)
    : buffer_(new std::byte[std::max(kFrame, kCacheLine + bytes)]) {
  std::fill_n(buffer_.get(), kFrame, std::byte{});
  copy(buffer_.get(), bytes_of(Envelope{topic, bytes}));
}

Parcel::Parcel(Topic topic, Input contents) : Parcel(topic, contents.size()) {
  copy(this->contents().data(), contents);
}

Output Parcel::overhang() const {
  return piece(contents(), kFrame - kCacheLine, contents().size());
}

void Parcel::send(Network& network, int member) const {
  network.send(member, {buffer_.get(), kFrame});
  if (!overhang().empty()) network.send(member, overhang());
}

Parcel Parcel::receive(Network& network, int member) {
  std::array<std::byte, kFrame> frame{};
  network.receive(member, frame);
  const auto envelope = read_as<Envelope>(frame);
  Parcel parcel(envelope.topic, envelope.bytes);
  copy(parcel.buffer_.get(), frame);
  if (!parcel.overhang().empty()) network.receive(member, parcel.overhang());
  return parcel;
}

Wire::Wire(Network& network, int member, Listener listener)
    : network_(network),
      member_(member),
      listener_(std::move(listener)),
      writer_([this] { write(); }),
      reader_([this] { read(); }) {}

Wire::~Wire() {
  const std::scoped_lock lock(mutex_);
  is_stopping_ = true;
  changed_.notify_all();
}

void Wire::send(Parcel parcel) {
  const std::scoped_lock lock(mutex_);
  if (!is_stopping_) queue_.push_back(std::move(parcel));
  changed_.notify_all();
}

std::size_t Wire::backlog() const {
  const std::scoped_lock lock(mutex_);
  return queue_.size();
}

void Wire::write() {
  pthread_setname_np(pthread_self(), "shardwise-out");
  while (true) {
    std::unique_lock lock(mutex_);
    changed_.wait(lock, [&] { return is_stopping_ || !queue_.empty(); });
    if (is_stopping_) return;
    const Parcel parcel = queue_.front();
    lock.unlock();
    try {
      parcel.send(network_, member_);
    } catch (const std::exception&) {
      // The reader reports the loss, once it has delivered what came before.
      lock.lock();
      is_stopping_ = true;
      queue_.clear();
      return;
    }
    lock.lock();
    queue_.pop_front();
    lock.unlock();
    listener_.on_sent();
  }
}

void Wire::read() {
  pthread_setname_np(pthread_self(), "shardwise-in");
  try {
    while (true) listener_.on_received(Parcel::receive(network_, member_));
  } catch (const std::exception&) {
    listener_.on_lost();
  }
}

}  // namespace shardwise::shm
