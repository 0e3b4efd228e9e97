#include "shardwise/transport/communicator.h"

#include <algorithm>
#include <stdexcept>
#include <utility>

#include "shardwise/shm/memory_limit.h"

namespace shardwise::transport {
namespace {

bool overlap(shm::Input a, shm::Input b) {
  return !a.empty() && !b.empty() && a.data() < b.data() + b.size() &&
         b.data() < a.data() + a.size();
}

// Private copies of the inputs that an output would overwrite before they have been read.
class OverlapGuard {
 public:
  // Returns `input`, or a copy if an output overlaps it. `harmless` is the output that gets this
  // very input, and so may be the same bytes.
  shm::Input protect(shm::Input input, Outputs outputs, const shm::Output* harmless) {
    const bool is_at_risk = std::ranges::any_of(outputs, [&](const shm::Output& output) {
      return overlap(input, output) && (&output != harmless || output.data() != input.data());
    });
    return is_at_risk ? copies_.emplace_back(input.begin(), input.end()) : input;
  }

 private:
  std::vector<std::vector<std::byte>> copies_;
};

template <class Part>
std::size_t elements_in(std::span<const Part> parts, kernels::DType dtype) {
  std::size_t bytes = 0;
  for (const Part& part : parts) bytes += part.size();
  return bytes / size_of(dtype);
}

template <class Part>
void sizes_of(std::span<const Part> parts, std::vector<std::size_t>& sizes) {
  std::ranges::transform(parts, sizes.begin(), &Part::size);
}

// Makes `parts` empty but for one.
template <class Part>
std::span<const Part> only(std::vector<Part>& parts, int member, std::type_identity_t<Part> part) {
  std::ranges::fill(parts, Part{});
  parts[member] = part;
  return parts;
}

std::unique_ptr<RemotePeers> connect_over(std::unique_ptr<Network> network,
                                          shm::StatusTable& status_table,
                                          const shm::LocalSockets& sockets) {
  if (status_table.members().host_count() == 1) return nullptr;
  if (!network) throw std::invalid_argument("a group on several hosts needs a network");
  return std::make_unique<RemotePeers>(status_table, sockets, std::move(network));
}

}  // namespace

Communicator::Communicator(const shm::Membership& members, const shm::ShareInvitation& share,
                           std::unique_ptr<Network> network)
    : sockets_(members, share),
      status_table_(members, sockets_),
      host_(status_table_, sockets_),
      remote_peers_(connect_over(std::move(network), status_table_, sockets_)),
      hierarchy_(remote_peers_
                     ? std::make_unique<HierarchicalTransport>(status_table_, host_, *remote_peers_)
                     : nullptr),
      transport_(hierarchy_ ? static_cast<Transport*>(hierarchy_.get()) : &host_),
      point_to_point_(status_table_, sockets_, remote_peers_.get()),
      part_sizes_{std::vector<std::size_t>(size()), std::vector<std::size_t>(size())},
      inputs_(size()),
      outputs_(size()) {}

void Communicator::close() {
  point_to_point_.close();
  if (remote_peers_) remote_peers_->close();
}

shm::Call Communicator::begin(shm::Header header, const shm::CallOptions& options) {
  // This comes before touching a staging buffer that a slower member may still be reading.
  status_table_.check();
  header.is_leaving = status_table_.is_leaving();
  header.tag = options.label.empty() ? 0 : std::hash<std::string>()(options.label) | 1U;
  status_table_.record_call(rank(), header, options.label);
  const bool has_parts = header.kind >= shm::CallKind::kGather;
  return {header, options.label, options.timeout.value_or(members().timeout),
          has_parts ? &part_sizes_ : nullptr};
}

shm::Header Communicator::rooted(shm::Header header, int root) const {
  members().check_member(root, "the root");
  header.root = members().job_ranks[root];
  return header;
}

// An average is over the whole group, in however many steps it is summed.
kernels::Reduction Communicator::resolve(Reduction reduction) const {
  check_reducible(reduction.dtype, reduction.op);
  if (reduction.op != kernels::ReduceOp::kAvg) return reduction;
  return {reduction.dtype, kernels::ReduceOp::kSum, reduction.divisor * size()};
}

void Communicator::check_list(std::size_t parts) const {
  if (std::cmp_equal(parts, size())) return;
  throw std::invalid_argument("expected one buffer for each of " + std::to_string(size()) +
                              " ranks, got " + std::to_string(parts));
}

void Communicator::barrier(const shm::CallOptions& options) {
  transport_->barrier(begin({}, options));
}

void Communicator::broadcast(shm::Output buffer, DType dtype, int root,
                             const shm::CallOptions& options) {
  const shm::Header header = rooted(
      {.kind = shm::CallKind::kBroadcast, .dtype = dtype, .count = buffer.size() / size_of(dtype)},
      root);
  transport_->all_gather(begin(header, options), only(outputs_, root, buffer),
                         rank() == root ? buffer : shm::Input{});
}

void Communicator::reduce(shm::Output buffer, Reduction reduction, int root,
                          const shm::CallOptions& options) {
  const Reduction resolved = resolve(reduction);
  const shm::Header header = rooted({.kind = shm::CallKind::kReduce,
                                     .dtype = reduction.dtype,
                                     .op = reduction.op,
                                     .count = buffer.size() / size_of(reduction.dtype)},
                                    root);
  transport_->reduce_scatter(begin(header, options), rank() == root ? buffer : shm::Output{},
                             only(inputs_, root, buffer), resolved);
}

void Communicator::all_reduce(shm::Output buffer, Reduction reduction,
                              const shm::CallOptions& options) {
  const Reduction resolved = resolve(reduction);
  const shm::Header header{.kind = shm::CallKind::kAllReduce,
                           .dtype = reduction.dtype,
                           .op = reduction.op,
                           .count = buffer.size() / size_of(reduction.dtype)};
  transport_->all_reduce(begin(header, options), buffer, resolved);
}

void Communicator::all_gather(Outputs outputs, shm::Input input, DType dtype,
                              const shm::CallOptions& options) {
  check_list(outputs.size());
  std::ranges::fill(part_sizes_.sent, input.size());
  sizes_of(outputs, part_sizes_.expected);
  const shm::Header header{
      .kind = shm::CallKind::kAllGather, .dtype = dtype, .count = elements_in(outputs, dtype)};
  OverlapGuard guard;
  transport_->all_gather(begin(header, options), outputs,
                         guard.protect(input, outputs, &outputs[rank()]));
}

void Communicator::reduce_scatter(shm::Output output, Inputs inputs, Reduction reduction,
                                  const shm::CallOptions& options) {
  const Reduction resolved = resolve(reduction);
  check_list(inputs.size());
  sizes_of(inputs, part_sizes_.sent);
  std::ranges::fill(part_sizes_.expected, output.size());
  const shm::Header header{.kind = shm::CallKind::kReduceScatter,
                           .dtype = reduction.dtype,
                           .op = reduction.op,
                           .count = elements_in(inputs, reduction.dtype)};
  OverlapGuard guard;
  for (int member = 0; member < size(); ++member) {
    inputs_[member] =
        guard.protect(inputs[member], {&output, 1}, member == rank() ? &output : nullptr);
  }
  transport_->reduce_scatter(begin(header, options), output, inputs_, resolved);
}

void Communicator::route(shm::Header header, Outputs outputs, Inputs inputs,
                         const shm::CallOptions& options) {
  check_list(outputs.size());
  check_list(inputs.size());
  sizes_of(inputs, part_sizes_.sent);
  sizes_of(outputs, part_sizes_.expected);
  OverlapGuard guard;
  for (int member = 0; member < size(); ++member) {
    inputs_[member] =
        guard.protect(inputs[member], outputs, member == rank() ? &outputs[member] : nullptr);
  }
  transport_->all_to_all(begin(header, options), outputs, inputs_);
}

void Communicator::all_to_all(Outputs outputs, Inputs inputs, DType dtype,
                              const shm::CallOptions& options) {
  route({.kind = shm::CallKind::kAllToAll, .dtype = dtype}, outputs, inputs, options);
}

void Communicator::gather(Outputs outputs, shm::Input input, DType dtype, int root,
                          const shm::CallOptions& options) {
  const shm::Header header = rooted({.kind = shm::CallKind::kGather, .dtype = dtype}, root);
  route(header, rank() == root ? outputs : only(outputs_, root, {}), only(inputs_, root, input),
        options);
}

void Communicator::scatter(shm::Output output, Inputs inputs, DType dtype, int root,
                           const shm::CallOptions& options) {
  const shm::Header header = rooted({.kind = shm::CallKind::kScatter, .dtype = dtype}, root);
  route(header, only(outputs_, root, output), rank() == root ? inputs : only(inputs_, root, {}),
        options);
}

std::vector<std::string> Communicator::exchange(const std::string& text,
                                                const shm::CallOptions& options) {
  std::vector<std::size_t> lengths(size());
  std::vector<shm::Output> places(size());
  for (int member = 0; member < size(); ++member) {
    places[member] = as_writable_bytes(std::span(&lengths[member], 1));
  }
  all_gather(places, shm::bytes_of(text.size()), DType::kInt64, options);

  std::vector<std::string> texts(size());
  if (std::ranges::max(lengths) == 0) return texts;
  for (int member = 0; member < size(); ++member) {
    texts[member].resize(lengths[member]);
    places[member] = as_writable_bytes(std::span(texts[member]));
  }
  all_gather(places, as_bytes(std::span(text)), DType::kUInt8, options);
  return texts;
}

std::shared_ptr<shm::Segment> Communicator::allocate(std::size_t bytes,
                                                     const shm::CallOptions& options) {
  if (remote_peers_) throw std::invalid_argument("ranks on several hosts cannot share memory");
  const shm::CallOptions labelled{std::to_string(bytes) + " shared bytes" +
                                      (options.label.empty() ? "" : " for " + options.label),
                                  options.timeout};
  const auto together = [&](const auto& step) {
    std::string problem;
    try {
      step();
    } catch (const std::exception& error) {
      problem = members().name_of(rank()) + " " + error.what();
    }
    for (const std::string& reported : exchange(problem, labelled)) {
      if (!reported.empty()) raise({reported});
    }
  };

  shm::File file;
  std::shared_ptr<shm::Segment> segment;
  together([&] { shm::check_room_for(bytes); });
  // The file is sent before a round and received after it, so that nobody waits on the socket.
  together([&] {
    if (sockets_.is_first()) file = sockets_.share_memory(bytes);
  });
  together([&] {
    if (!sockets_.is_first()) file = sockets_.receive();
    segment = shm::Segment::map(file);
    shm::commit_share({file.get(), 0, bytes}, rank(), size());
  });
  return segment;
}

}  // namespace shardwise::transport
