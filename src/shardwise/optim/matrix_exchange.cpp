#include "shardwise/optim/matrix_exchange.h"

#include <algorithm>
#include <numeric>
#include <tuple>
#include <utility>

#include <c10/util/accumulate.h>

#include "shardwise/comm/symmetric_heap.h"
#include "shardwise/device/memory.h"

namespace shardwise::optim {
namespace {

using plan::Piece;

// The pieces that one side of an all-to-all has, each with its place in the buffer.
class PackedPieces {
 public:
  // `peer_of` gives a piece's other end as a rank of the group, or nothing if it stays out.
  template <class PeerOf>
  PackedPieces(std::span<const Piece> pieces, const PeerOf& peer_of, int peers,
               at::TensorOptions options)
      : splits_(peers) {
    std::vector<std::vector<const Piece*>> by_peer(peers);
    for (const Piece& piece : pieces) {
      const std::optional<int> peer = peer_of(piece);
      if (!peer) continue;
      by_peer[*peer].push_back(&piece);
      splits_[*peer] += plan::volume_of(piece.in_box);
    }
    buffer_ = at::empty({c10::sum_integers(splits_)}, options);
    std::int64_t used = 0;
    for (const auto& of_peer : by_peer) {
      for (const Piece* piece : of_peer) {
        const std::int64_t volume = plan::volume_of(piece->in_box);
        const at::Tensor flat = buffer_.narrow(0, std::exchange(used, used + volume), volume);
        places_.emplace_back(piece, flat.view(plan::shape_of(piece->in_box)));
      }
    }
  }

  auto begin() const { return places_.begin(); }
  auto end() const { return places_.end(); }

  void send_to(const PackedPieces& arriving, const comm::Group& group) const {
    group.all_to_all(arriving.buffer_, buffer_, arriving.splits_, splits_);
  }

 private:
  comm::Group::Splits splits_;
  at::Tensor buffer_;
  std::vector<std::pair<const Piece*, at::Tensor>> places_;
};

// A group of the whole mesh, and the rank in it of each place in the mesh.
std::pair<comm::Group, std::vector<int>> group_spanning(const DeviceMesh& mesh,
                                                        const GroupOfMesh& group_of) {
  std::vector<int> members(mesh.ranks().size());
  std::iota(members.begin(), members.end(), 0);
  for (int dim = 0; dim < mesh.ndim(); ++dim) {
    if (mesh.shape()[dim] == std::ssize(members)) return {mesh.group(dim), members};
  }
  TORCH_CHECK_VALUE(group_of, "matrices on ", to_string(mesh),
                    " travel in one group of all its ranks; set Muon::Settings::group_of");
  std::vector<int> sorted = mesh.ranks();
  std::ranges::sort(sorted);
  std::ranges::transform(mesh.ranks(), members.begin(), [&](int rank) {
    return static_cast<int>(std::ranges::lower_bound(sorted, rank) - sorted.begin());
  });
  return {group_of(mesh), members};
}

}  // namespace

at::Tensor select_box(const at::Tensor& tensor, const plan::Box& box) {
  std::int64_t offset = tensor.storage_offset();
  for (std::int64_t dim = 0; dim < tensor.dim(); ++dim)
    offset += box[dim].start * tensor.stride(dim);
  return tensor.as_strided(plan::shape_of(box), tensor.strides(), offset);
}

MatrixExchange::MatrixExchange(std::optional<DeviceMesh> mesh, at::TensorOptions options,
                               GroupOfMesh group_of)
    : mesh_(std::move(mesh)), options_(options), group_of_(std::move(group_of)) {
  for (int dim = 0; mesh_ && dim < mesh_->ndim(); ++dim) {
    rank_ = static_cast<int>((rank_ * mesh_->shape()[dim]) + mesh_->coordinate()[dim]);
  }
}

void MatrixExchange::assign(std::vector<plan::Task> tasks, std::int64_t bucket_bytes,
                            std::string label) {
  label_ = std::move(label);
  tasks_ = std::move(tasks);
  rounds_.clear();
  travelling_size_ = 0;
  const Shape mesh_shape = mesh_ ? mesh_->shape() : Shape();
  const auto capacity = bucket_bytes / static_cast<std::int64_t>(options_.dtype().itemsize());
  for (const plan::Bucket& bucket : plan::assign_owners(tasks_, mesh_shape, capacity)) {
    Round round{.transfers = plan::plan_transfers(rank_, bucket, tasks_, mesh_shape),
                .gathers = bucket.gathers,
                .scatters = bucket.scatters};
    for (const plan::Assignment& assignment : bucket.assignments) {
      const std::int64_t end = assignment.offset + plan::volume_of(tasks_[assignment.task].box);
      if (bucket.scatters) travelling_size_ = std::max(travelling_size_, end);
      if (assignment.owner != rank_) continue;
      round.own.push_back(assignment);
      round.staging_size = end;
    }
    rounds_.push_back(std::move(round));
  }
}

std::vector<const Piece*> MatrixExchange::held() const {
  std::vector<const Piece*> pieces;
  for (const Round& round : rounds_) {
    for (const Piece& piece : round.transfers.held) pieces.push_back(&piece);
  }
  return pieces;
}

void MatrixExchange::prepare() {
  if (!mesh_ || travelling_size_ == 0) return;
  if (!group_) std::tie(group_, members_) = group_spanning(*mesh_, group_of_);
  if (group().backend() == nullptr || !options_.device().is_cpu()) return;
  const comm::ScopedLabel label(label_);
  group().barrier();
  const bool has_room =
      shared_staging_buffers_.defined() && shared_staging_buffers_.size(1) >= travelling_size_;
  if (has_room || group().shared_memory(options_.device()) == nullptr) return;
  shared_staging_buffers_.reset();
  const std::size_t bytes = options_.dtype().itemsize() * travelling_size_ * group().size();
  shared_staging_buffers_ =
      tensor_over(comm::storage_in(group().allocate(bytes), 0, bytes),
                  {group().size(), travelling_size_}, options_.dtype().toScalarType());
}

void MatrixExchange::run(const Work& work) const {
  const comm::ScopedLabel label(label_);
  for (const Round& round : rounds_) {
    const bool is_shared = round.scatters && shared_staging_buffers_.defined();
    is_shared ? run_in_shared_memory(round, work) : run_by_messages(round, work);
  }
}

void MatrixExchange::run_in_shared_memory(const Round& round, const Work& work) const {
  const auto place = [&](const Piece& piece) {
    return place_of(piece, shared_staging_buffers_[piece.assignment.owner]);
  };
  for (const Piece& piece : round.transfers.held) {
    if (piece.is_gathered) place(piece).copy_(work.supply(piece));
  }
  if (round.gathers) group().barrier();
  work.perform(round.own, shared_staging_buffers_[rank_]);
  group().barrier();
  for (const Piece& piece : round.transfers.held) work.receive(piece, place(piece));
  group().barrier();
}

void MatrixExchange::run_by_messages(const Round& round, const Work& work) const {
  const std::vector<Piece>& held = round.transfers.held;
  // The two ends of the pieces that travel in one direction.
  const auto pack = [&](bool is_gathering) {
    const auto member = [&](const Piece& piece, int peer) -> std::optional<int> {
      if (peer == rank_ || (is_gathering && !piece.is_gathered)) return std::nullopt;
      return members_[peer];
    };
    const auto owner = [&](const Piece& piece) { return member(piece, piece.assignment.owner); };
    const auto holder = [&](const Piece& piece) { return member(piece, piece.holder); };
    return std::pair(PackedPieces(held, owner, group().size(), options_),
                     PackedPieces(round.transfers.owned, holder, group().size(), options_));
  };

  const at::Tensor staging = at::empty({round.staging_size}, options_);
  for (const Piece& piece : held) {
    if (piece.assignment.owner == rank_) place_of(piece, staging).copy_(work.supply(piece));
  }
  if (round.gathers) {
    const auto [at_holder, at_owner] = pack(/*is_gathering=*/true);
    for (const auto& [piece, place] : at_holder) place.copy_(work.supply(*piece));
    at_holder.send_to(at_owner, group());
    for (const auto& [piece, place] : at_owner) place_of(*piece, staging).copy_(place);
  }
  work.perform(round.own, staging);
  if (round.scatters) {
    const auto [at_holder, at_owner] = pack(/*is_gathering=*/false);
    for (const auto& [piece, place] : at_owner) place.copy_(place_of(*piece, staging));
    at_owner.send_to(at_holder, group());
    for (const auto& [piece, place] : at_holder) work.receive(*piece, place);
  }
  for (const Piece& piece : held) {
    if (piece.assignment.owner == rank_) work.receive(piece, place_of(piece, staging));
  }
}

at::Tensor MatrixExchange::place_of(const Piece& piece, const at::Tensor& staging) const {
  const plan::Box& box = tasks_[piece.assignment.task].box;
  const at::Tensor flat = staging.narrow(0, piece.assignment.offset, plan::volume_of(box));
  return select_box(flat.view(plan::shape_of(box)), piece.in_box);
}

}  // namespace shardwise::optim
