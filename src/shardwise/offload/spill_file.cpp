#include "shardwise/offload/spill_file.h"

#include <fcntl.h>
#include <linux/magic.h>
#include <sys/vfs.h>

#include <array>
#include <chrono>
#include <cstdlib>
#include <utility>

#include "shardwise/kernels/checksum.h"

namespace shardwise::offload {
namespace {

using shm::kPage;

// A smaller buffer is all edge, and so needs no spare page to be read into.
constexpr std::size_t kSmallestWithBody = 64 * shm::kKiB;
// An abandoned transfer stops between chunks.
constexpr std::size_t kChunk = 8 * shm::kMiB;
constexpr std::size_t kLargestFile = std::size_t{1} << 62U;

shm::File open_unnamed(const std::filesystem::path& directory) {
  shm::File file(open(directory.c_str(), O_TMPFILE | O_EXCL | O_RDWR | O_CLOEXEC, 0600));
  if (file.is_open()) return file;
  // NFS, for one, cannot make a file without a name.
  std::string name = directory / "shardwise-XXXXXX";
  file = shm::File(shm::checked(mkostemp(name.data(), O_CLOEXEC),
                                "make a file for activations in " + directory.string()));
  unlink(name.c_str());
  return file;
}

std::size_t distance_to_page(const std::byte* address) {
  const auto number = reinterpret_cast<std::uintptr_t>(address);
  return shm::round_up(number, kPage) - number;
}

}  // namespace

bool is_in_memory(const std::filesystem::path& directory) {
  struct statfs system{};
  return statfs(directory.c_str(), &system) == 0 &&
         (system.f_type == TMPFS_MAGIC || std::cmp_equal(system.f_type, RAMFS_MAGIC));
}

SpillFile::SpillFile(std::filesystem::path directory)
    : directory_(std::move(directory)),
      file_(open_unnamed(directory_)),
      is_direct_(fcntl(file_.get(), F_SETFL, O_DIRECT) == 0) {
  free_.give(0, kLargestFile);
  worker_ = std::thread([this] { serve(); });
}

SpillFile::~SpillFile() {
  {
    const std::scoped_lock lock(mutex_);
    is_closing_ = true;
  }
  changed_.notify_all();
  worker_.join();
}

plan::Bandwidth SpillFile::bandwidth() const {
  const std::scoped_lock lock(mutex_);
  return meter_.bandwidth();
}

void SpillFile::serve() {
  pthread_setname_np(pthread_self(), "shardwise-spill");
  std::unique_lock lock(mutex_);
  while (true) {
    changed_.wait(lock, [&] { return is_closing_ || !queue_.empty(); });
    if (is_closing_) return;
    run(*queue_.front(), lock);
  }
}

void SpillFile::run(Extent& extent, std::unique_lock<std::mutex>& lock) {
  queue_.erase(extent.place_);
  extent.progress_ = Extent::Progress::kRunning;
  lock.unlock();
  const auto start = std::chrono::steady_clock::now();
  std::string problem = transfer(extent);
  const std::chrono::duration<double> taken = std::chrono::steady_clock::now() - start;
  lock.lock();
  if (problem.empty()) meter_.note(extent.direction_, extent.buffer_.size(), taken.count());
  extent.problem_ = std::move(problem);
  extent.progress_ = Extent::Progress::kOver;
  changed_.notify_all();
}

std::string SpillFile::transfer(Extent& extent) const {
  const bool is_write = extent.direction_ == Direction::kWrite;
  const shm::Output head = extent.buffer_.first(extent.head_);
  const shm::Output body = extent.buffer_.subspan(extent.head_, extent.body_);
  const shm::Output tail = extent.buffer_.subspan(extent.head_ + extent.body_);
  alignas(kPage) std::array<std::byte, kSmallestWithBody> copy;  // NOLINT(*-member-init)
  const shm::Output edges(copy.data(), extent.edge_pages());
  if (is_write) {
    std::ranges::fill(edges, std::byte{});
    shm::copy(edges.data(), head);
    shm::copy(edges.data() + head.size(), tail);
  }

  std::uint64_t checksum = 0;
  std::size_t offset = extent.offset_;
  for (const shm::Output part : {edges, body}) {
    for (std::size_t start = 0; start < part.size(); start += kChunk) {
      if (extent.is_abandoned_) return "it was abandoned";
      const shm::Output chunk = shm::piece(part, start, kChunk);
      if (auto problem = transfer(extent.direction_, chunk, offset); !problem.empty())
        return problem;
      checksum = kernels::checksum(chunk, checksum);
      offset += chunk.size();
    }
  }

  if (is_write) {
    extent.checksum_ = checksum;
    return {};
  }
  shm::copy(head.data(), edges.first(head.size()));
  shm::copy(tail.data(), edges.subspan(head.size(), tail.size()));
  return checksum == extent.checksum_ ? "" : "they are not the bytes that were written";
}

std::string SpillFile::transfer(Direction direction, shm::Output pages, std::size_t offset) const {
  const int file = file_.get();
  const ssize_t count = direction == Direction::kWrite ? shm::write_at(file, offset, pages)
                                                       : shm::read_at(file, offset, pages);
  if (count < 0) return std::generic_category().message(errno);
  if (count < std::ssize(pages)) return "the file ends early";
  if (!is_direct_) {
    // The cache lets go only of pages that are on the disk.
    if (fdatasync(file) != 0) return std::generic_category().message(errno);
    posix_fadvise(file, static_cast<off_t>(offset), std::ssize(pages), POSIX_FADV_DONTNEED);
  }
  return {};
}

SpillFile::Extent::Extent(SpillFile& file, shm::Input buffer)
    : file_(file), buffer_(const_cast<std::byte*>(buffer.data()), buffer.size()) {
  if (buffer.size() >= kSmallestWithBody) {
    head_ = distance_to_page(buffer.data());
    body_ = shm::round_down(buffer.size() - head_, kPage);
  }
  const std::scoped_lock lock(file_.mutex_);
  offset_ = file_.free_.take(edge_pages() + body_).value();
  enqueue(Direction::kWrite);
}

SpillFile::Extent::~Extent() {
  is_abandoned_ = true;
  std::unique_lock lock(file_.mutex_);
  if (progress_ == Progress::kQueued) file_.queue_.erase(place_);
  file_.changed_.wait(lock, [&] { return progress_ != Progress::kRunning; });
  file_.free_.give(offset_, edge_pages() + body_);
}

std::size_t SpillFile::Extent::room_to_read() const {
  return buffer_.size() + (body_ > 0 ? kPage : 0);
}

shm::Output SpillFile::Extent::start_reading(shm::Output room) {
  const std::scoped_lock lock(file_.mutex_);
  buffer_ = room.subspan(body_ > 0 ? distance_to_page(room.data() + head_) : 0, buffer_.size());
  enqueue(Direction::kRead);
  return buffer_;
}

void SpillFile::Extent::enqueue(Direction direction) {
  direction_ = direction;
  progress_ = Progress::kQueued;
  place_ = file_.queue_.insert(file_.queue_.end(), this);
  file_.changed_.notify_all();
}

bool SpillFile::Extent::is_over() const {
  const std::scoped_lock lock(file_.mutex_);
  return progress_ == Progress::kOver;
}

void SpillFile::Extent::wait() {
  std::unique_lock lock(file_.mutex_);
  // This thread does the transfer, so that it does not wait behind less urgent ones.
  if (progress_ == Progress::kQueued) file_.run(*this, lock);
  file_.changed_.wait(lock, [&] { return progress_ == Progress::kOver; });
  if (problem_.empty()) return;
  const std::string what = shm::describe_bytes(buffer_.size()) + " of activations ";
  const std::string where = file_.directory_.string() + ": " + problem_;
  raise({direction_ == Direction::kWrite
             ? "could not write " + what + "to " + where +
                   "; make room there, choose another directory, or raise the budget"
             : "could not read " + what + "back from " + where +
                   "; repeat the step, or choose a directory on another disk"});
}

}  // namespace shardwise::offload
