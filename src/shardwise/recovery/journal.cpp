#include "shardwise/recovery/journal.h"

#include <algorithm>
#include <array>
#include <stdexcept>

#include "shardwise/kernels/checksum.h"

namespace shardwise::recovery {
namespace {

// The step is summed too, so that a stray write to the table shows.
std::uint64_t checksum_of(shm::Input bytes, std::uint64_t step, std::byte* copy = nullptr) {
  const std::size_t whole = shm::round_down(bytes.size(), shm::kCacheLine);
  const std::uint64_t sum = kernels::checksum(bytes.first(whole), step + 1, copy);
  if (whole == bytes.size()) return sum;
  if (copy != nullptr) shm::copy(copy + whole, bytes.subspan(whole));
  std::array<std::byte, shm::kCacheLine> padded{};
  shm::copy(padded.data(), bytes.subspan(whole));
  return kernels::checksum(padded, sum);
}

// A kill lands between two instructions, as a signal handler does, so only the compiler could show
// a successor the stores out of order.
void store_in_order(std::atomic<std::uint64_t>& word, std::uint64_t value) {
  std::atomic_signal_fence(std::memory_order_seq_cst);
  word.store(value, std::memory_order_release);
  std::atomic_signal_fence(std::memory_order_seq_cst);
}

}  // namespace

Journal::Journal(Arena& arena, std::span<const shm::Output> regions, int writers,
                 std::size_t piece_bytes)
    : writers_(writers), piece_bytes_(piece_bytes) {
  for (const shm::Output region : regions) {
    for (std::size_t offset = 0; offset < region.size(); offset += piece_bytes) {
      pieces_.push_back({shm::piece(region, offset, piece_bytes), offset, pieces_.size()});
    }
  }
  std::span<const Piece> rest = pieces_;
  for (const shm::Output region : regions) {
    const std::size_t count = shm::round_up(region.size(), piece_bytes) / piece_bytes;
    if (count > 0) pieces_by_region_[region.data()] = rest.first(count);
    rest = rest.subspan(count);
  }
  table_ = arena.allocate(pieces_.size() * sizeof(Entry));
  entries_ = table_->as<Entry>();
  buffers_ = arena.allocate(writers * (sizeof(UndoBuffer) + piece_bytes));
  redo_log_ = RedoLog(arena, pieces_.size() * piece_bytes);
  for (int writer = 0; writer < writers; ++writer) undo(buffer_of(writer));
}

std::span<const Journal::Piece> Journal::pieces_of(shm::Input region) const {
  if (region.empty()) return {};
  const auto found = pieces_by_region_.find(region.data());
  if (found == pieces_by_region_.end() ||
      found->second.back().offset + found->second.back().bytes.size() != region.size()) {
    throw std::invalid_argument(
        "a weight or its state has left the memory that outlives its rank; pass --max-restarts=0 "
        "to train without recovery");
  }
  return found->second;
}

void Journal::seal(const Piece& piece) { entries_[piece.index] = {0, checksum_of(piece.bytes, 0)}; }

bool Journal::is_intact(const Piece& piece) const {
  const Entry& entry = entries_[piece.index];
  return checksum_of(piece.bytes, entry.step) == entry.checksum;
}

std::uint64_t Journal::latest_step() const {
  std::uint64_t latest = 0;
  for (const Piece& piece : pieces_) latest = std::max(latest, entries_[piece.index].step);
  return latest;
}

Journal::UndoBuffer& Journal::buffer_of(int writer) const {
  std::byte* start = buffers_->data() + (writer * (sizeof(UndoBuffer) + piece_bytes_));
  return *reinterpret_cast<UndoBuffer*>(start);
}

std::byte* Journal::saved_in(UndoBuffer& buffer) {
  return reinterpret_cast<std::byte*>(&buffer + 1);
}

bool Journal::save(int writer, const Piece& piece) {
  UndoBuffer& buffer = buffer_of(writer);
  buffer.entry = entries_[piece.index];
  const std::uint64_t found = checksum_of(piece.bytes, buffer.entry.step, saved_in(buffer));
  store_in_order(buffer.piece, piece.index + 1);
  return found == buffer.entry.checksum;
}

void Journal::commit(int writer, const Piece& piece, bool was_intact) {
  // An update must not hide damage that was there before it.
  const std::uint64_t checksum = checksum_of(piece.bytes, step_);
  entries_[piece.index] = {step_, was_intact ? checksum : ~checksum};
  store_in_order(buffer_of(writer).piece, 0);
}

void Journal::undo(UndoBuffer& buffer) {
  const std::uint64_t index = buffer.piece - 1;
  // A buffer that a stray write has hit can only spoil a piece, which then fails its check.
  if (index < pieces_.size()) {
    const shm::Output bytes = pieces_[index].bytes;
    shm::copy(bytes.data(), {saved_in(buffer), bytes.size()});
    entries_[index] = buffer.entry;
  }
  store_in_order(buffer.piece, 0);
}

}  // namespace shardwise::recovery
