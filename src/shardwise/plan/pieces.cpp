#include "shardwise/plan/pieces.h"

#include <algorithm>
#include <map>
#include <set>

namespace shardwise::pieces {
namespace {

using Indices = std::vector<Interval>;
using Box = std::vector<Overlap::Run>;

// Whether `parts` have each index below `length` once, and each has its own in order.
bool is_partition(const std::set<Indices>& parts, std::int64_t length) {
  Indices all;
  for (const Indices& part : parts) {
    if (part.empty() || !std::ranges::is_sorted(part)) return false;
    all.insert(all.end(), part.begin(), part.end());
  }
  std::ranges::sort(all);
  std::int64_t reached = 0;
  for (const auto& [start, stop] : all) {
    if (start != reached || stop <= start) return false;
    reached = stop;
  }
  return reached == length;
}

// Halves the outermost dimension of `box` until its span is short enough.
void add_reads(Box box, const Shape& piece, std::int64_t longest, std::vector<Read>& reads) {
  Read read;
  std::int64_t last = 0;
  for (std::size_t dim = 0; dim < box.size(); ++dim) {
    read.span.start = (read.span.start * piece[dim]) + box[dim].in_first;
    last = (last * piece[dim]) + box[dim].in_first + box[dim].size - 1;
    read.shape.push_back(box[dim].size);
    read.place.push_back(box[dim].in_second);
  }
  read.span.stop = last + 1;
  const auto outermost = std::ranges::find_if(box, [](const auto& run) { return run.size > 1; });
  if (read.span.size() <= longest || outermost == box.end()) {
    reads.push_back(std::move(read));
    return;
  }
  const auto [in_piece, in_local, size] = *outermost;
  const std::int64_t half = size / 2;
  *outermost = {in_piece, in_local, half};
  add_reads(box, piece, longest, reads);
  *outermost = {in_piece + half, in_local + half, size - half};
  add_reads(box, piece, longest, reads);
}

}  // namespace

std::vector<std::vector<int>> choose_writers(std::span<const Tensor> tensors) {
  struct Piece {
    std::size_t tensor;
    std::int64_t bytes;
    std::vector<int> holders;
  };
  std::vector<Piece> pieces;
  for (std::size_t index = 0; index < tensors.size(); ++index) {
    std::map<std::vector<Indices>, std::size_t> known;
    for (const auto& [rank, region] : tensors[index].holdings) {
      if (region.volume() == 0) continue;
      const auto [entry, is_new] = known.try_emplace(region.intervals, pieces.size());
      if (is_new) pieces.push_back({index, region.volume() * tensors[index].element_bytes, {}});
      pieces[entry->second].holders.push_back(rank);
    }
  }
  // Pieces with the fewest holders go first, and then the largest, so that the small ones even out
  // what is left.
  std::ranges::stable_sort(
      pieces, {}, [](const Piece& piece) { return std::pair{piece.holders.size(), -piece.bytes}; });
  std::map<int, std::int64_t> loads;
  std::vector<std::vector<int>> writers(tensors.size());
  for (const Piece& piece : pieces) {
    const int idlest = std::ranges::min(piece.holders, {}, [&](int rank) { return loads[rank]; });
    loads[idlest] += piece.bytes;
    writers[piece.tensor].push_back(idlest);
  }
  return writers;
}

bool is_grid(const Shape& shape, std::span<const Region> regions) {
  if (std::ranges::count(shape, 0) > 0) return regions.empty();
  std::set<std::vector<Indices>> cells;
  for (const Region& region : regions) {
    const bool is_new = cells.insert(region.intervals).second;
    if (!is_new || region.intervals.size() != shape.size()) return false;
  }
  std::size_t count = 1;
  for (std::size_t dim = 0; dim < shape.size(); ++dim) {
    std::set<Indices> parts;
    for (const Region& region : regions) parts.insert(region.intervals[dim]);
    count *= parts.size();
    if (count > regions.size() || !is_partition(parts, shape[dim])) return false;
  }
  return count == regions.size();
}

std::vector<Read> plan_reads(const Region& stored, const Region& wanted, std::int64_t longest) {
  const Overlap overlap(stored, wanted);
  Shape counts;
  std::int64_t boxes = 1;
  for (const auto& runs : overlap.runs) boxes *= counts.emplace_back(std::ssize(runs));

  std::vector<Read> reads;
  for (std::int64_t index = 0; index < boxes; ++index) {
    Box box;
    for (const std::int64_t run : coordinate_at(index, counts)) {
      box.push_back(overlap.runs[box.size()][run]);
    }
    add_reads(std::move(box), stored.local_shape(), longest, reads);
  }
  return reads;
}

}  // namespace shardwise::pieces
