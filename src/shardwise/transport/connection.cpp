#include "shardwise/transport/connection.h"

#include <pthread.h>

#include <algorithm>
#include <exception>
#include <utility>

namespace shardwise::transport {

Connection::Connection(Network& network, int member, Listener listener)
    : network_(network),
      member_(member),
      listener_(std::move(listener)),
      writer_([this] { write(); }),
      reader_([this] { read(); }) {}

Connection::~Connection() {
  const std::scoped_lock lock(mutex_);
  is_stopping_ = true;
  changed_.notify_all();
}

void Connection::send(Packet packet) {
  const std::scoped_lock lock(mutex_);
  if (!is_stopping_) queue_.push_back(std::move(packet));
  changed_.notify_all();
}

std::size_t Connection::backlog() const {
  const std::scoped_lock lock(mutex_);
  return std::ranges::count_if(queue_, &Packet::belongs_to_call);
}

void Connection::write() {
  pthread_setname_np(pthread_self(), "shardwise-out");
  while (true) {
    std::unique_lock lock(mutex_);
    changed_.wait(lock, [&] { return is_stopping_ || !queue_.empty(); });
    if (is_stopping_) return;
    const Packet packet = queue_.front();
    lock.unlock();
    try {
      packet.send(network_, member_);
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

void Connection::read() {
  pthread_setname_np(pthread_self(), "shardwise-in");
  try {
    while (true) listener_.on_received(Packet::receive(network_, member_));
  } catch (const std::exception&) {
    listener_.on_lost();
  }
}

}  // namespace shardwise::transport
