#include "shardwise/shm/communicator.h"

#include <algorithm>
#include <cstring>
#include <stdexcept>
#include <string>

namespace shardwise::shm {
namespace {

// Up to this size a round's latency outweighs the arithmetic, so every member reduces everything.
constexpr std::size_t kOneRoundBytes = std::size_t{16} * 1024;
constexpr std::size_t kAlignment = 64;

// Up to `limit` elements from `start` on: none, once past the end.
template <class Byte>
Elements<Byte> piece(Elements<Byte> whole, std::size_t start, std::size_t limit,
                     std::size_t width) {
  start = std::min(start, whole.count);
  return {whole.data + (start * width), std::min(limit, whole.count - start)};
}

void copy_bytes(std::byte* to, const std::byte* from, std::size_t bytes) {
  if (bytes > 0 && to != from) std::memcpy(to, from, bytes);
}

// Calls `body(start)` for each piece, and once if there is none: empty calls are compared too.
template <class Body>
void for_each_piece(std::size_t count, std::size_t limit, const Body& body) {
  for (std::size_t start = 0; start == 0 || start < count; start += limit) body(start);
}

template <class Part>
std::size_t longest(std::span<const Part> parts) {
  return std::ranges::max(parts, {}, &Part::count).count;
}

template <class Part>
Header with_parts(Header header, std::span<const Part> parts, int members) {
  if (std::ssize(parts) != members) {
    throw std::invalid_argument("expected one buffer for each of " + std::to_string(members) +
                                " ranks, got " + std::to_string(parts.size()));
  }
  for (const Part& part : parts) {
    header.count += part.count;
    header.split = (header.split * 0x100000001B3U) + part.count;
  }
  return header;
}

}  // namespace

Communicator::Communicator(const Membership& members, const ShareInvitation& share)
    : members_(members),
      links_(members, share),
      board_(members, links_),
      sources_(members.size()) {}

void Communicator::barrier(const CallOptions& options) { board_.round({}, options); }

void Communicator::broadcast(Output buffer, kernels::DType dtype, int root,
                             const CallOptions& options) {
  if (root < 0 || root >= size()) {
    throw std::invalid_argument("the root of a broadcast must be between 0 and " +
                                std::to_string(size() - 1) + ", got " + std::to_string(root));
  }
  const Header header{.kind = CallKind::kBroadcast,
                      .dtype = dtype,
                      .root = members_.job_ranks[root],
                      .count = buffer.count};
  const std::size_t width = size_of(dtype);
  const std::size_t limit = Board::kOutboxBytes / width;
  for_each_piece(buffer.count, limit, [&](std::size_t start) {
    const Output part = piece(buffer, start, limit, width);
    if (rank() == root) copy_bytes(board_.outbox(), part.data, part.count * width);
    board_.round(header, options);
    if (rank() != root) copy_bytes(part.data, board_.inbox(root), part.count * width);
  });
}

void Communicator::all_gather(std::span<const Output> outputs, const std::byte* input,
                              kernels::DType dtype, const CallOptions& options) {
  const Header header{.kind = CallKind::kAllGather, .dtype = dtype};
  gather(with_parts(header, outputs, size()), outputs, input, options);
}

void Communicator::reduce_scatter(std::byte* output, std::span<const Input> inputs,
                                  kernels::Reduction reduction, const CallOptions& options) {
  check_reducible(reduction.dtype, reduction.op);
  const Header header{
      .kind = CallKind::kReduceScatter, .dtype = reduction.dtype, .op = reduction.op};
  scatter_reduced(with_parts(header, inputs, size()), output, inputs, reduction, options);
}

void Communicator::all_reduce(Output buffer, kernels::Reduction reduction,
                              const CallOptions& options) {
  check_reducible(reduction.dtype, reduction.op);
  const Header header{.kind = CallKind::kAllReduce,
                      .dtype = reduction.dtype,
                      .op = reduction.op,
                      .count = buffer.count};
  const std::size_t width = size_of(reduction.dtype);
  if (buffer.count * width <= kOneRoundBytes) {
    copy_bytes(board_.outbox(), buffer.data, buffer.count * width);
    board_.round(header, options);
    for (int member = 0; member < size(); ++member) sources_[member] = board_.inbox(member);
    kernels::reduce(buffer.data, sources_, buffer.count, reduction);
    return;
  }

  // Each member reduces its share of a piece, and hands it round while it is still in the cache.
  std::vector<Input> inputs(size());
  std::vector<Output> outputs(size());
  const std::size_t limit = lane_bytes() / width * size();
  for_each_piece(buffer.count, limit, [&](std::size_t start) {
    const Output part = piece(buffer, start, limit, width);
    const std::size_t share = (part.count + size() - 1) / size();
    for (int member = 0; member < size(); ++member) {
      outputs[member] = piece(part, member * share, share, width);
      inputs[member] = {outputs[member].data, outputs[member].count};
    }
    scatter_reduced(header, outputs[rank()].data, inputs, reduction, options);
    gather(header, outputs, outputs[rank()].data, options);
  });
}

std::shared_ptr<Segment> Communicator::allocate(std::size_t bytes, const CallOptions& options) {
  // Sent before the round and received after it, so that nobody waits on the socket, where a
  // mismatch would go unnoticed.
  File file;
  if (rank() == 0) {
    file = create_memory_file(bytes);
    links_.send(file);
  }
  board_.round({.kind = CallKind::kAllocate, .count = bytes}, options);
  if (rank() != 0) file = links_.receive();
  return std::make_shared<Segment>(file, bytes);
}

void Communicator::gather(const Header& header, std::span<const Output> outputs,
                          const std::byte* input, const CallOptions& options) {
  const std::size_t width = size_of(header.dtype);
  const std::size_t limit = Board::kOutboxBytes / width;
  for_each_piece(longest(outputs), limit, [&](std::size_t start) {
    const Input mine = piece(Input{input, outputs[rank()].count}, start, limit, width);
    if (size() > 1) copy_bytes(board_.outbox(), mine.data, mine.count * width);
    board_.round(header, options);
    for (int member = 0; member < size(); ++member) {
      const Output part = piece(outputs[member], start, limit, width);
      copy_bytes(part.data, member == rank() ? mine.data : board_.inbox(member),
                 part.count * width);
    }
  });
}

// An outbox is cut into one lane for each member that will read from it.
std::size_t Communicator::lane_bytes() const {
  return Board::kOutboxBytes / size() / kAlignment * kAlignment;
}

void Communicator::scatter_reduced(const Header& header, std::byte* output,
                                   std::span<const Input> inputs, kernels::Reduction reduction,
                                   const CallOptions& options) {
  const std::size_t width = size_of(header.dtype);
  const std::size_t lane = lane_bytes();
  const std::size_t limit = lane / width;
  for_each_piece(longest(inputs), limit, [&](std::size_t start) {
    for (int member = 0; member < size(); ++member) {
      const Input part = piece(inputs[member], start, limit, width);
      if (member != rank())
        copy_bytes(board_.outbox() + (member * lane), part.data, part.count * width);
    }
    board_.round(header, options);
    const Input mine = piece(inputs[rank()], start, limit, width);
    if (mine.count == 0) return;
    for (int member = 0; member < size(); ++member) {
      sources_[member] = member == rank() ? mine.data : board_.inbox(member) + (rank() * lane);
    }
    kernels::reduce(output + (start * width), sources_, mine.count, reduction);
  });
}

}  // namespace shardwise::shm
