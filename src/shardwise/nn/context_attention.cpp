#include "shardwise/nn/context_attention.h"

#include <utility>

#include "shardwise/device/precision.h"
#include "shardwise/dtensor/dtensor.h"
#include "shardwise/dtensor/random.h"
#include "shardwise/nn/layouts.h"
#include "shardwise/nn/ring.h"

namespace shardwise::nn {
namespace {

// The dimensions of all tensors below.
constexpr std::int64_t kPositions = 1;
constexpr std::int64_t kHeads = 2;

void check_shapes(const Qkv& inputs, const Mask& mask) {
  const auto& [query, key, value] = inputs;
  const bool fits = query.dim() == 4 && key.dim() == 4 && value.dim() == 4 &&
                    key.sizes().slice(0, 3) == value.sizes().slice(0, 3) &&
                    key.size(0) == query.size(0) && key.size(1) > 0 &&
                    query.size(1) % key.size(1) == 0 && key.size(3) == query.size(3);
  TORCH_CHECK_VALUE(fits, "a query of shape ", query.sizes(), ", a key of ", key.sizes(),
                    " and a value of ", value.sizes(),
                    " do not fit as [samples, heads, positions, features]");
  TORCH_CHECK_VALUE(query.size(2) == mask.length() && key.size(2) == mask.length(),
                    "context parallelism is for self-attention with no cache, but got ",
                    query.size(2), " queries, ", key.size(2), " keys and a mask of ",
                    mask.length());
}

// Inputs are cast as scaled_dot_product_attention's are.
at::Tensor by_position(const at::Tensor& tensor) {
  return tensor.to(dtype_under_autocast(tensor)).transpose(1, 2);
}

bool divides_evenly(const Split& heads, std::int64_t unit) {
  for (std::int64_t owner = 0; owner < heads.owner_count(); ++owner) {
    if (heads.size_of(owner) % unit != 0) return false;
  }
  return true;
}

}  // namespace

at::Tensor context_attention(Qkv inputs, const Mask& mask, const Scoring& scoring,
                             const DeviceMesh& submesh, ContextMethod method) {
  check_shapes(inputs, mask);
  auto& [query, key, value] = inputs;
  for (at::Tensor* tensor : {&query, &key, &value}) *tensor = by_position(*tensor);
  const Joined joined(query, submesh);
  const DeviceMesh& mesh = joined.mesh;
  std::int64_t copies = query.size(kHeads) / key.size(kHeads);

  const Split own_heads =
      joined.layout.split_or_whole(kHeads, query.size(kHeads)).without(joined.axis.mesh_dim);
  const Split zigzag = Split::zigzag(joined.axis, mask.length());
  const bool is_ring =
      method == ContextMethod::kRing ||
      (method == ContextMethod::kAuto && !divides_evenly(own_heads, copies * joined.axis.size));
  const Split heads = is_ring ? own_heads : own_heads.refined(joined.axis);
  const Split sequence = is_ring ? zigzag : Split(mask.length());
  if (!heads.shrunk(copies)) {  // A group is cut, so each query head gets a key head of its own.
    for (at::Tensor* shared : {&key, &value}) {
      *shared = shared->unsqueeze(kHeads + 1)
                    .expand({-1, -1, -1, copies, -1})
                    .flatten(kHeads, kHeads + 1);
    }
    copies = 1;
  }

  const Layout of_queries({{kPositions, sequence}, {kHeads, heads}}, {});
  const Layout of_keys = of_queries.with(kHeads, heads.shrunk(copies).value());
  const auto local = [&](const at::Tensor& tensor, const Layout& layout) {
    return to_local(redistribute(Joined(tensor, submesh).dtensor, mesh, layout));
  };
  // Replicas draw alike, and the others each for themselves.
  const std::int64_t place = (heads.owner_at(mesh.coordinate()) * sequence.owner_count()) +
                             sequence.owner_at(mesh.coordinate());
  const std::uint64_t seed = scoring.dropout > 0 ? dtensor::draw_key(mesh, {}) + place : 0;
  const at::Tensor output = ring_attention(
      {local(query, of_queries), local(key, of_keys), local(value, of_keys)}, mask, scoring,
      sequence, is_ring ? std::optional(submesh.group(0)) : std::nullopt, seed);

  Shape shape = query.sizes().vec();
  shape.back() = value.size(-1);
  return redistribute(from_local(output, mesh, of_queries, shape), mesh,
                      Layout({{kPositions, zigzag}, {kHeads, own_heads}}, {}))
      .transpose(1, 2);
}

}  // namespace shardwise::nn
