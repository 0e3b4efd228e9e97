#pragma once

#include <cstddef>
#include <memory>
#include <vector>

#include "shardwise/shm/segment.h"

namespace shardwise::recovery {

// Memory that outlives a rank. It is handed out from the rank's file in order and never taken back,
// so a successor that makes the same requests gets the same memory, with all that was left in it.
class Arena {
 public:
  struct Range {
    int owner = 0;  // The range lies in this rank's file.
    std::size_t offset = 0;
    std::size_t bytes = 0;
  };

  // The launcher owns the `files`, one for each rank. Unless they are inherited, they must be
  // empty.
  Arena(std::vector<int> files, int rank, bool is_inherited);

  // Raises if so much new memory is more than the host has free.
  void check_room_for(std::size_t bytes) const;
  Range reserve(std::size_t bytes);
  shm::FileRange in_file(const Range& range) const;
  // A new range's pages must be taken before they are touched. See shm/pages.h.
  void commit(const Range& range, std::size_t start, std::size_t bytes) const;
  void commit_share(const Range& range, int share, int shares) const;
  // Any rank may map a range.
  std::shared_ptr<shm::Segment> map(const Range& range);
  // This checks, reserves, commits and maps.
  std::shared_ptr<shm::Segment> allocate(std::size_t bytes);

  bool holds(shm::Input bytes) const;

 private:
  std::vector<int> files_;
  int rank_;
  bool is_inherited_;
  std::size_t end_ = 0;
  std::vector<std::shared_ptr<shm::Segment>> segments_;
};

}  // namespace shardwise::recovery
