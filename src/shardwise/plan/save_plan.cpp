#include "shardwise/plan/save_plan.h"

#include <algorithm>
#include <map>
#include <string_view>
#include <utility>

#include "shardwise/plan/pieces.h"
#include "shardwise/plan/text.h"

namespace shardwise::pieces {
namespace {

void compare_checksums(std::span<const LocalTensors> by_rank) {
  using Part = std::pair<std::string_view, std::vector<std::vector<Interval>>>;
  std::map<Part, std::pair<int, std::uint32_t>> firsts;
  for (int rank = 0; rank < std::ssize(by_rank); ++rank) {
    for (const LocalTensor& tensor : by_rank[rank]) {
      if (!tensor.checksum) continue;
      const auto [first, expected] =
          firsts.try_emplace({tensor.name, tensor.region.intervals}, rank, *tensor.checksum)
              .first->second;
      if (*tensor.checksum == expected) continue;
      throw ReplicaError(tensor.name + " counts as replicated, but differs between rank " +
                         std::to_string(first) + " and rank " + std::to_string(rank) +
                         "; make it a DTensor, or give each rank's a name of its own");
    }
  }
}

std::string describe_on(const LocalTensor& tensor, int rank) {
  return tensor.dtype + " of shape " + bracketed(tensor.shape) + " on rank " + std::to_string(rank);
}

void check_same_type(const LocalTensor& first, int first_rank, const LocalTensor& other, int rank) {
  if (first.dtype == other.dtype && first.shape == other.shape) return;
  throw std::invalid_argument(first.name + " is " + describe_on(first, first_rank) + ", but " +
                              describe_on(other, rank) +
                              "; make it a DTensor, or the same on all ranks");
}

}  // namespace

std::vector<std::size_t> tensors_to_write(std::span<const LocalTensors> by_rank, int rank) {
  compare_checksums(by_rank);
  // The tensors are numbered in the order in which their names first appear.
  std::map<std::string_view, std::size_t> numbers;
  std::vector<Tensor> tensors;
  std::vector<const LocalTensor*> firsts;
  std::map<std::size_t, std::size_t> own_indices;
  for (int holder = 0; holder < std::ssize(by_rank); ++holder) {
    for (std::size_t index = 0; index < by_rank[holder].size(); ++index) {
      const LocalTensor& local = by_rank[holder][index];
      const auto [entry, is_new] = numbers.try_emplace(local.name, tensors.size());
      const std::size_t number = entry->second;
      if (is_new) {
        tensors.push_back({local.element_bytes, {}});
        firsts.push_back(&local);
      } else if (local.is_shared) {
        check_same_type(*firsts[number], tensors[number].holdings.front().rank, local, holder);
      } else {
        continue;
      }
      tensors[number].holdings.push_back({holder, local.region});
      if (holder == rank) own_indices[number] = index;
    }
  }
  const std::vector<std::vector<int>> writers = choose_writers(tensors);
  std::vector<std::size_t> written;
  for (const auto& [number, index] : own_indices) {
    if (std::ranges::count(writers[number], rank) > 0) written.push_back(index);
  }
  return written;
}

}  // namespace shardwise::pieces
