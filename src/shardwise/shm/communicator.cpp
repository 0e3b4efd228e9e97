#include "shardwise/shm/communicator.h"

#include <algorithm>
#include <stdexcept>
#include <utility>

#include "shardwise/shm/memory_limit.h"

namespace shardwise::shm {
namespace {

bool overlap(Input a, Input b) {
  return !a.empty() && !b.empty() && a.data() < b.data() + b.size() &&
         b.data() < a.data() + a.size();
}

// Private copies of the inputs that an output would overwrite before they have been read.
class Shelter {
 public:
  // `harmless` is the output that gets this very input, and so may be the same bytes.
  Input protect(Input input, Outputs outputs, const Output* harmless) {
    const bool is_at_risk = std::ranges::any_of(outputs, [&](const Output& output) {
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

std::unique_ptr<Bridge> bridge_over(std::unique_ptr<Network> network, Roster& roster,
                                    const Links& links) {
  if (roster.members().host_count() == 1) return nullptr;
  if (!network) throw std::invalid_argument("a group on several hosts needs a network");
  return std::make_unique<Bridge>(roster, links, std::move(network));
}

}  // namespace

Communicator::Communicator(const Membership& members, const ShareInvitation& share,
                           std::unique_ptr<Network> network)
    : links_(members, share),
      roster_(members, links_),
      host_(roster_, links_),
      bridge_(bridge_over(std::move(network), roster_, links_)),
      hierarchy_(bridge_ ? std::make_unique<Hierarchy>(roster_, host_, *bridge_) : nullptr),
      transport_(hierarchy_ ? static_cast<Transport*>(hierarchy_.get()) : &host_),
      mailroom_(roster_, links_, bridge_.get()),
      ledger_{std::vector<std::size_t>(size()), std::vector<std::size_t>(size())},
      inputs_(size()),
      outputs_(size()) {}

void Communicator::close() {
  mailroom_.close();
  if (bridge_) bridge_->close();
}

Call Communicator::begin(Header header, const CallOptions& options) {
  roster_.check();  // Before touching a box that a slower member may still be reading.
  header.is_leaving = roster_.is_leaving();
  header.tag = options.label.empty() ? 0 : std::hash<std::string>()(options.label) | 1U;
  roster_.record_call(rank(), header, options.label);
  const bool has_parts = header.kind >= CallKind::kGather;
  return {header, options.label, options.timeout.value_or(members().timeout),
          has_parts ? &ledger_ : nullptr};
}

Header Communicator::rooted(Header header, int root) const {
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

void Communicator::barrier(const CallOptions& options) { transport_->barrier(begin({}, options)); }

void Communicator::broadcast(Output buffer, DType dtype, int root, const CallOptions& options) {
  const Header header = rooted(
      {.kind = CallKind::kBroadcast, .dtype = dtype, .count = buffer.size() / size_of(dtype)},
      root);
  transport_->all_gather(begin(header, options), only(outputs_, root, buffer),
                         rank() == root ? buffer : Input{});
}

void Communicator::reduce(Output buffer, Reduction reduction, int root,
                          const CallOptions& options) {
  const Reduction resolved = resolve(reduction);
  const Header header = rooted({.kind = CallKind::kReduce,
                                .dtype = reduction.dtype,
                                .op = reduction.op,
                                .count = buffer.size() / size_of(reduction.dtype)},
                               root);
  transport_->reduce_scatter(begin(header, options), rank() == root ? buffer : Output{},
                             only(inputs_, root, buffer), resolved);
}

void Communicator::all_reduce(Output buffer, Reduction reduction, const CallOptions& options) {
  const Reduction resolved = resolve(reduction);
  const Header header{.kind = CallKind::kAllReduce,
                      .dtype = reduction.dtype,
                      .op = reduction.op,
                      .count = buffer.size() / size_of(reduction.dtype)};
  transport_->all_reduce(begin(header, options), buffer, resolved);
}

void Communicator::all_gather(Outputs outputs, Input input, DType dtype,
                              const CallOptions& options) {
  check_list(outputs.size());
  std::ranges::fill(ledger_.sent, input.size());
  sizes_of(outputs, ledger_.expected);
  const Header header{
      .kind = CallKind::kAllGather, .dtype = dtype, .count = elements_in(outputs, dtype)};
  Shelter shelter;
  transport_->all_gather(begin(header, options), outputs,
                         shelter.protect(input, outputs, &outputs[rank()]));
}

void Communicator::reduce_scatter(Output output, Inputs inputs, Reduction reduction,
                                  const CallOptions& options) {
  const Reduction resolved = resolve(reduction);
  check_list(inputs.size());
  sizes_of(inputs, ledger_.sent);
  std::ranges::fill(ledger_.expected, output.size());
  const Header header{.kind = CallKind::kReduceScatter,
                      .dtype = reduction.dtype,
                      .op = reduction.op,
                      .count = elements_in(inputs, reduction.dtype)};
  Shelter shelter;
  for (int member = 0; member < size(); ++member) {
    inputs_[member] =
        shelter.protect(inputs[member], {&output, 1}, member == rank() ? &output : nullptr);
  }
  transport_->reduce_scatter(begin(header, options), output, inputs_, resolved);
}

void Communicator::route(Header header, Outputs outputs, Inputs inputs,
                         const CallOptions& options) {
  check_list(outputs.size());
  check_list(inputs.size());
  sizes_of(inputs, ledger_.sent);
  sizes_of(outputs, ledger_.expected);
  Shelter shelter;
  for (int member = 0; member < size(); ++member) {
    inputs_[member] =
        shelter.protect(inputs[member], outputs, member == rank() ? &outputs[member] : nullptr);
  }
  transport_->all_to_all(begin(header, options), outputs, inputs_);
}

void Communicator::all_to_all(Outputs outputs, Inputs inputs, DType dtype,
                              const CallOptions& options) {
  route({.kind = CallKind::kAllToAll, .dtype = dtype}, outputs, inputs, options);
}

void Communicator::gather(Outputs outputs, Input input, DType dtype, int root,
                          const CallOptions& options) {
  const Header header = rooted({.kind = CallKind::kGather, .dtype = dtype}, root);
  route(header, rank() == root ? outputs : only(outputs_, root, {}), only(inputs_, root, input),
        options);
}

void Communicator::scatter(Output output, Inputs inputs, DType dtype, int root,
                           const CallOptions& options) {
  const Header header = rooted({.kind = CallKind::kScatter, .dtype = dtype}, root);
  route(header, only(outputs_, root, output), rank() == root ? inputs : only(inputs_, root, {}),
        options);
}

std::vector<std::string> Communicator::exchange(const std::string& text,
                                                const CallOptions& options) {
  std::vector<std::size_t> lengths(size());
  std::vector<Output> places(size());
  for (int member = 0; member < size(); ++member) {
    places[member] = as_writable_bytes(std::span(&lengths[member], 1));
  }
  all_gather(places, bytes_of(text.size()), DType::kInt64, options);

  std::vector<std::string> texts(size());
  if (std::ranges::max(lengths) == 0) return texts;
  for (int member = 0; member < size(); ++member) {
    texts[member].resize(lengths[member]);
    places[member] = as_writable_bytes(std::span(texts[member]));
  }
  all_gather(places, as_bytes(std::span(text)), DType::kUInt8, options);
  return texts;
}

std::shared_ptr<Segment> Communicator::allocate(std::size_t bytes, const CallOptions& options) {
  if (bridge_) throw std::invalid_argument("ranks on several hosts cannot share memory");
  const CallOptions labelled{std::to_string(bytes) + " shared bytes" +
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

  File file;
  std::shared_ptr<Segment> segment;
  together([&] { check_room_for(bytes); });
  // Sent before a round and received after it, so that nobody waits on the socket.
  together([&] {
    if (links_.is_first()) file = links_.share_memory(bytes);
  });
  together([&] {
    if (!links_.is_first()) file = links_.receive();
    segment = Segment::map(file);
    const std::size_t share = round_up(bytes, size() * kPage) / size();
    const Input mine = piece(Input{segment->data(), bytes}, rank() * share, share);
    commit(file, mine.data() - segment->data(), mine.size());
  });
  return segment;
}

}  // namespace shardwise::shm
