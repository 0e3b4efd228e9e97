#include "shardwise/optim/journaled.h"

#include <algorithm>
#include <atomic>

#include <ATen/Parallel.h>

#include "shardwise/device/memory.h"
#include "shardwise/dtensor/impl.h"

namespace shardwise::optim {

std::span<const recovery::Journal::Piece> pieces_of(const recovery::Journal& journal,
                                                    const at::Tensor& tensor) {
  return journal.pieces_of(bytes_of(dtensor::local_of(tensor)));
}

void share_among_writers(const recovery::Journal& journal, std::size_t count,
                         const std::function<void(int, std::size_t)>& visit) {
  constexpr std::size_t kRun = 4;  // Neighbouring pieces keep the prefetcher going.
  std::atomic<std::size_t> next{0};
  const auto runs = static_cast<std::int64_t>((count + kRun - 1) / kRun);
  const std::int64_t writers = std::min<std::int64_t>(journal.writers(), runs);
  at::parallel_for(0, writers, 1, [&](std::int64_t writer, std::int64_t) {
    for (std::size_t start = 0; (start = next.fetch_add(kRun)) < count;) {
      for (std::size_t index = start; index < std::min(start + kRun, count); ++index) {
        visit(static_cast<int>(writer), index);
      }
    }
  });
}

void copy_once(recovery::Journal& journal, const at::Tensor& tensor, const at::Tensor& values) {
  const auto pieces = pieces_of(journal, tensor);
  const at::Tensor dense = values.contiguous();
  const shm::Input source = bytes_of(dense);
  share_among_writers(journal, pieces.size(), [&](int writer, std::size_t index) {
    const auto& [bytes, offset, _] = pieces[index];
    const shm::Input from = source.subspan(offset, bytes.size());
    journal.update(writer, pieces[index], [&, to = bytes.data()] { shm::copy(to, from); });
  });
}

}  // namespace shardwise::optim
