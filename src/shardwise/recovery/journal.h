#pragma once

// The journal lets a rank change its state in place and be killed at any instruction.
//
// The state is cut into *pieces*. A step changes each at most once, and first copies it to an undo
// buffer. So a successor finds every piece either as it was or as it should be, and knows which. It
// repeats the step's changes, and those that were made are skipped.
//
// Each piece has a checksum, which shows whether anything but the journal has written to it.

#include <atomic>
#include <cstddef>
#include <cstdint>
#include <map>
#include <memory>
#include <span>
#include <vector>

#include "shardwise/recovery/arena.h"
#include "shardwise/recovery/redo_log.h"

namespace shardwise::recovery {

class Journal {
 public:
  // A piece stays in the cache while it is copied, changed and summed.
  static constexpr std::size_t kPieceBytes = 64 * shm::kKiB;

  struct Piece {
    shm::Output bytes;
    std::size_t offset = 0;  // This is where it starts in its region.
    std::size_t index = 0;
  };

  // Guards `regions` of the arena, for so many threads that write at once. If the arena is
  // inherited, it undoes any change that was cut short.
  Journal(Arena& arena, std::span<const shm::Output> regions, int writers,
          std::size_t piece_bytes = kPieceBytes);

  int writers() const { return writers_; }
  std::span<const Piece> pieces() const { return pieces_; }
  // Throws std::invalid_argument unless `region` is one of those that it guards.
  std::span<const Piece> pieces_of(shm::Input region) const;

  // Accepts whatever the piece holds now.
  void seal(const Piece& piece);
  bool is_intact(const Piece& piece) const;

  // The changes that follow are those of `step`, which counts from 1.
  void begin(std::uint64_t step) { step_ = step; }
  // The last step that has changed any piece, or 0.
  std::uint64_t latest_step() const;

  // Calls `change()`, which writes to the piece, unless this step has already changed it.
  template <class Change>
  void update(int writer, const Piece& piece, const Change& change) {
    if (entries_[piece.index].step == step_) return;
    const bool was_intact = save(writer, piece);
    change();
    commit(writer, piece, was_intact);
  }

  // It has room for as much as the journal guards.
  RedoLog& redo_log() { return redo_log_; }

 private:
  struct Entry {
    std::uint64_t step;
    std::uint64_t checksum;
  };

  // The saved bytes follow it.
  struct alignas(shm::kCacheLine) UndoBuffer {
    std::atomic<std::uint64_t> piece;  // This is the index plus 1, or 0 if the buffer is free.
    Entry entry;
  };

  UndoBuffer& buffer_of(int writer) const;
  static std::byte* saved_in(UndoBuffer& buffer);
  bool save(int writer, const Piece& piece);
  void commit(int writer, const Piece& piece, bool was_intact);
  void undo(UndoBuffer& buffer);

  int writers_;
  std::size_t piece_bytes_;
  std::vector<Piece> pieces_;
  std::map<const std::byte*, std::span<const Piece>> pieces_by_region_;
  std::shared_ptr<shm::Segment> buffers_;
  std::shared_ptr<shm::Segment> table_;
  Entry* entries_ = nullptr;
  RedoLog redo_log_;
  std::uint64_t step_ = 0;
};

}  // namespace shardwise::recovery
