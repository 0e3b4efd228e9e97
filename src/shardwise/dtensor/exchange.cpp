#include "shardwise/dtensor/exchange.h"

#include <algorithm>
#include <utility>
#include <vector>

#include <c10/util/accumulate.h>

namespace shardwise::dtensor {
namespace {

void copy_runs(const at::Tensor& destination, const at::Tensor& source, const Overlap& overlap,
               std::int64_t dim) {
  if (dim == std::ssize(overlap.runs)) {
    destination.copy_(source);
    return;
  }
  for (const auto& [from, to, size] : overlap.runs[dim]) {
    const auto cut = [&, size = size](const at::Tensor& tensor, std::int64_t start) {
      return size == tensor.size(dim) ? tensor : tensor.narrow(dim, start, size);
    };
    copy_runs(cut(destination, to), cut(source, from), overlap, dim + 1);
  }
}

// The overlap with its elements laid side by side in place of one of its regions.
Overlap packed(Overlap overlap, std::int64_t Overlap::Run::* side) {
  for (auto& runs : overlap.runs) {
    std::int64_t start = 0;
    for (Overlap::Run& run : runs) run.*side = std::exchange(start, start + run.size);
  }
  return overlap;
}

// A block goes from one rank to another, a mesh dimension at a time. At any moment a rank has one
// block for each *slot*, a coordinate in `mesh_dims`. In the dimensions that the block has crossed
// the slot tells where it comes from, and in the others where it goes.
class Router {
 public:
  Router(const DeviceMesh& mesh, std::span<const int> mesh_dims, const RegionAt& held_at,
         const RegionAt& wanted_at)
      : mesh_(mesh), mesh_dims_(mesh_dims), held_at_(held_at), wanted_at_(wanted_at) {
    for (const int dim : mesh_dims) slot_shape_.push_back(mesh.shape()[dim]);
  }

  at::Tensor run(const at::Tensor& local) const {
    const auto options = local.options().device(mesh_.device());
    std::vector<at::Tensor> blocks;
    blocks.reserve(slots());
    for (std::int64_t slot = 0; slot < slots(); ++slot) {
      blocks.push_back(select_overlap(local, contents(slot, /*crossed=*/0)));
    }
    for (std::size_t hop = 0; hop < mesh_dims_.size(); ++hop) cross(blocks, hop, options);

    at::Tensor result = at::empty(wanted_at_(mesh_.coordinate()).local_shape(), local.options());
    for (std::int64_t slot = 0; slot < slots(); ++slot) {
      copy_overlap(result, blocks[slot],
                   packed(contents(slot, mesh_dims_.size()), &Overlap::Run::in_first));
    }
    return result;
  }

 private:
  std::int64_t slots() const { return c10::multiply_integers(slot_shape_); }

  Overlap contents(std::int64_t slot, std::size_t crossed) const {
    const Shape place = coordinate_at(slot, slot_shape_);
    Shape source = mesh_.coordinate();
    Shape destination = mesh_.coordinate();
    for (std::size_t i = 0; i < place.size(); ++i) {
      (i < crossed ? source : destination)[mesh_dims_[i]] = place[i];
    }
    return {held_at_(source), wanted_at_(destination)};
  }

  void cross(std::vector<at::Tensor>& blocks, std::size_t hop, at::TensorOptions options) const {
    const comm::Group& group = mesh_.group(mesh_dims_[hop]);
    std::vector<std::vector<std::int64_t>> slots_of(group.size());
    std::vector<Shape> coming(slots());
    comm::Group::Splits sent(group.size());
    comm::Group::Splits expected(group.size());
    for (std::int64_t slot = 0; slot < slots(); ++slot) {
      const std::int64_t member = coordinate_at(slot, slot_shape_)[hop];
      if (member == group.rank()) continue;
      slots_of[member].push_back(slot);
      coming[slot] = contents(slot, hop + 1).shape();
      sent[member] += blocks[slot].numel();
      expected[member] += c10::multiply_integers(coming[slot]);
    }

    const at::Tensor input = at::empty({c10::sum_integers(sent)}, options);
    const at::Tensor output = at::empty({c10::sum_integers(expected)}, options);
    const auto next = [](const at::Tensor& buffer, std::int64_t& used, at::IntArrayRef shape) {
      const std::int64_t count = c10::multiply_integers(shape);
      return buffer.narrow(0, std::exchange(used, used + count), count).view(shape);
    };
    std::int64_t packed_count = 0;
    std::int64_t unpacked_count = 0;
    for (const auto& of_member : slots_of) {
      for (const std::int64_t slot : of_member) {
        next(input, packed_count, blocks[slot].sizes()).copy_(blocks[slot]);
        blocks[slot] = next(output, unpacked_count, coming[slot]);
      }
    }
    group.all_to_all(output, input, std::move(expected), std::move(sent));
  }

  const DeviceMesh& mesh_;
  std::span<const int> mesh_dims_;
  const RegionAt& held_at_;
  const RegionAt& wanted_at_;
  Shape slot_shape_;
};

}  // namespace

void copy_overlap(const at::Tensor& destination, const at::Tensor& source, const Overlap& overlap) {
  copy_runs(destination, source, overlap, 0);
}

at::Tensor select_overlap(const at::Tensor& source, const Overlap& overlap) {
  if (std::ranges::any_of(overlap.runs, [](const auto& runs) { return runs.size() != 1; })) {
    at::Tensor selected = at::empty(overlap.shape(), source.options());
    copy_overlap(selected, source, packed(overlap, &Overlap::Run::in_second));
    return selected;
  }
  at::Tensor selected = source;
  for (std::int64_t dim = 0; dim < source.dim(); ++dim) {
    const Overlap::Run& run = overlap.runs[dim].front();
    if (run.size != source.size(dim)) selected = selected.narrow(dim, run.in_first, run.size);
  }
  return selected;
}

at::Tensor exchange(const at::Tensor& local, const DeviceMesh& mesh, std::span<const int> mesh_dims,
                    const RegionAt& held_at, const RegionAt& wanted_at) {
  return Router(mesh, mesh_dims, held_at, wanted_at).run(local);
}

}  // namespace shardwise::dtensor
