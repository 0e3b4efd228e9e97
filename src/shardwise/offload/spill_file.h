#pragma once

// Room on a disk for bytes that are to leave memory. The file has no name, so it goes with the
// process however that ends, and its I/O is direct, so the bytes do not stay in the page cache.

#include <atomic>
#include <condition_variable>
#include <cstdint>
#include <filesystem>
#include <list>
#include <mutex>
#include <string>
#include <thread>

#include "shardwise/offload/bandwidth_meter.h"
#include "shardwise/shm/bytes.h"
#include "shardwise/shm/file.h"
#include "shardwise/shm/free_list.h"

namespace shardwise::offload {

// Whether files in `directory` are kept in memory, as in a tmpfs.
bool is_in_memory(const std::filesystem::path& directory);

// One thread does the transfers, in the order in which they were started.
class SpillFile {
 public:
  class Extent;

  explicit SpillFile(std::filesystem::path directory);
  ~SpillFile();

  plan::Bandwidth bandwidth() const;

 private:
  void serve();
  // Takes `extent` out of the queue and does its transfer, unlocked.
  void run(Extent& extent, std::unique_lock<std::mutex>& lock);
  // Both return what went wrong, or nothing.
  std::string transfer(Extent& extent) const;
  std::string transfer(Direction direction, shm::Output pages, std::size_t offset) const;

  std::filesystem::path directory_;
  shm::File file_;
  bool is_direct_;

  mutable std::mutex mutex_;  // This guards all below, and the extents' transfers.
  std::condition_variable changed_;
  std::list<Extent*> queue_;
  shm::FreeList free_;
  BandwidthMeter meter_;
  bool is_closing_ = false;
  std::thread worker_;
};

// The place of one buffer in the file. Direct I/O takes whole pages: the buffer's *body* moves in
// place, and the *edges* around that by way of a copy.
class SpillFile::Extent {
 public:
  // Starts writing. A buffer must stay alive and unchanged until `wait` or the destructor returns.
  Extent(SpillFile& file, shm::Input buffer);
  Extent(const Extent&) = delete;
  Extent& operator=(const Extent&) = delete;
  // Abandons the transfer.
  ~Extent();

  // What `start_reading` needs: the buffer's size, and up to a page more.
  std::size_t room_to_read() const;
  // Call this only after a write that succeeded. It returns where in `room` the bytes will be.
  shm::Output start_reading(shm::Output room);

  bool is_over() const;
  // Raises if the transfer failed, or read other bytes than were written.
  void wait();

 private:
  friend SpillFile;
  enum class Progress : std::uint8_t { kQueued, kRunning, kOver };

  void enqueue(Direction direction);
  std::size_t edge_pages() const { return shm::round_up(buffer_.size() - body_, shm::kPage); }

  SpillFile& file_;
  shm::Output buffer_;
  std::size_t head_ = 0;  // The edge before the body.
  std::size_t body_ = 0;
  std::size_t offset_ = 0;  // This is where the edges start in the file. The body follows them.
  std::uint64_t checksum_ = 0;

  Direction direction_ = Direction::kWrite;
  Progress progress_ = Progress::kOver;
  std::list<Extent*>::iterator place_;  // This is the extent's place in the file's queue.
  std::atomic<bool> is_abandoned_{false};
  std::string problem_;
};

}  // namespace shardwise::offload
