#include "shardwise/pipeline/messenger.h"

#include <algorithm>
#include <utility>

namespace shardwise::pipeline {
namespace {

// The words of a header. A description that does not fit goes on in a message of its own.
enum Field : std::uint8_t { kReceived, kCulprit, kLength, kDescription };
constexpr std::uint8_t kHeaderWords = 128;

constexpr std::int64_t kNobody = -1;

}  // namespace

Messenger::Messenger(DeviceMesh pipeline_mesh)
    : pipeline_mesh_(std::move(pipeline_mesh)),
      group_(pipeline_mesh_.group(0)),
      peers_(group_.size()) {}

void Messenger::send(const Packet& packet, int to) {
  post_header(kNobody, packet.description, to);
  for (const at::Tensor& payload : packet.payloads) post(payload, to);
}

void Messenger::send(const FailureNotice& failure, int to) {
  post_header(failure.rank, Shape(failure.cause.begin(), failure.cause.end()), to);
}

std::variant<Tensors, FailureNotice> Messenger::receive(int from) {
  Shape words(kHeaderWords);
  const auto fill_from = [&](std::int64_t start) {
    fill(at::from_blob(&words[start], {std::ssize(words) - start}, at::kLong), from);
  };
  fill_from(0);
  words.resize(kDescription + words[kLength]);
  if (words.size() > kHeaderWords) fill_from(kHeaderWords);
  confirm(peers_[from], words[kReceived]);

  const auto description = std::span(words).subspan(kDescription);
  if (words[kCulprit] != kNobody) {
    return FailureNotice{static_cast<int>(words[kCulprit]),
                         {description.begin(), description.end()}};
  }
  ReceiveBuffers buffers = make_receive_buffers(description, pipeline_mesh_);
  for (const at::Tensor& payload : buffers.payloads) fill(payload, from);
  return std::move(buffers.tensors);
}

void Messenger::flush() {
  for (Peer& peer : peers_) confirm(peer, peer.confirmed + std::ssize(peer.unconfirmed));
}

void Messenger::post_header(std::int64_t culprit, std::span<const std::int64_t> words, int to) {
  Shape header{peers_[to].received, culprit, std::ssize(words)};
  header.insert(header.end(), words.begin(), words.end());
  header.resize(std::max<std::size_t>(header.size(), kHeaderWords));
  const at::Tensor all = at::tensor(header);
  post(all.slice(0, 0, kHeaderWords), to);
  if (header.size() > kHeaderWords) post(all.slice(0, kHeaderWords), to);
}

void Messenger::post(const at::Tensor& flat, int to) {
  const at::Tensor bytes = flat.to(group_.message_device(flat.device()));
  peers_[to].unconfirmed.push_back({group_.start_send(bytes, to), bytes});
}

void Messenger::fill(const at::Tensor& flat, int from) {
  const at::Device device = group_.message_device(flat.device());
  const at::Tensor bytes = device == flat.device() ? flat : at::empty_like(flat, device);
  group_.start_receive(bytes, from).wait();
  if (!bytes.is_same(flat)) flat.copy_(bytes);
  ++peers_[from].received;
}

// Gloo cannot be asked whether a send is over without waiting for it, so the receiver says.
void Messenger::confirm(Peer& peer, std::int64_t count) {
  for (; peer.confirmed < count; ++peer.confirmed) {
    peer.unconfirmed.front().pending.wait();
    peer.unconfirmed.pop_front();
  }
}

}  // namespace shardwise::pipeline
