#pragma once

#include <condition_variable>
#include <cstdint>
#include <deque>
#include <functional>
#include <memory>
#include <mutex>
#include <thread>

#include "shardwise/shm/bytes.h"

namespace shardwise::shm {

// Carries bytes between members on different hosts. For each member and direction there is one call
// at a time, and a receive has the size of the send that it meets. Calls block, without a timeout,
// and throw if the connection is lost.
class Network {
 public:
  Network() = default;
  Network(const Network&) = delete;
  Network& operator=(const Network&) = delete;
  virtual ~Network() = default;

  virtual void send(int member, Input bytes) = 0;
  virtual void receive(int member, Output bytes) = 0;
  // Loses all connections, which ends the calls in progress.
  virtual void close() = 0;
};

// Bytes with a topic. Copies share the bytes.
class Parcel {
 public:
  enum class Topic : std::uint8_t { kStatus, kFarewell, kPost, kData, kLetter };

  Parcel(Topic topic, std::size_t bytes);
  Parcel(Topic topic, Input contents);

  Topic topic() const { return envelope().topic; }
  Output contents() const { return {buffer_.get() + kCacheLine, envelope().bytes}; }

  void send(Network& network, int member) const;
  static Parcel receive(Network& network, int member);

 private:
  struct Envelope {
    Topic topic;
    std::size_t bytes;
  };

  Envelope envelope() const { return read_as<Envelope>({buffer_.get(), kCacheLine}); }
  Output overhang() const;

  std::shared_ptr<std::byte[]> buffer_;  // NOLINT(*-avoid-c-arrays): left uninitialised
};

// Parcels to and from one member, in order. Threads of its own do the blocking, so that whoever
// waits for a parcel can watch and be interrupted as in any other wait.
class Wire {
 public:
  // Called on those threads.
  struct Listener {
    std::function<void(Parcel)> on_received;
    std::function<void()> on_sent;
    std::function<void()> on_lost;
  };

  Wire(Network& network, int member, Listener listener);
  Wire(const Wire&) = delete;
  Wire& operator=(const Wire&) = delete;
  // The network must have been closed.
  ~Wire();

  void send(Parcel parcel);
  // The parcels that would be lost if this process ended now.
  std::size_t backlog() const;

 private:
  void write();
  void read();

  Network& network_;
  int member_;
  Listener listener_;

  mutable std::mutex mutex_;
  std::condition_variable changed_;
  std::deque<Parcel> queue_;
  bool is_stopping_ = false;

  std::jthread writer_;
  std::jthread reader_;
};

}  // namespace shardwise::shm
