#include "shardwise/nn/ring.h"

#include <cmath>
#include <utility>

#include <ATen/OpMathType.h>
#include <torch/csrc/autograd/custom_function.h>

namespace shardwise::nn {
namespace {

using torch::autograd::AutogradContext;
using torch::autograd::variable_list;

// One rank's keys and values, or their gradients, in one buffer.
struct KvBlock {
  at::Tensor flat;
  at::Tensor key;
  at::Tensor value;
  at::Tensor sent{};  // What left in exchange for it, which must live until `pending` is over.
  comm::Pending pending{};
};

class Ring final : public torch::CustomClassHolder {
 public:
  Ring(Mask mask, Scoring scoring, Split sequence, std::optional<comm::Group> group,
       std::uint64_t seed)
      : mask_(std::move(mask)),
        scoring_(scoring),
        sequence_(std::move(sequence)),
        group_(std::move(group)),
        rank_(group_ ? group_->rank() : 0),
        size_(group_ ? group_->size() : 1),
        seed_(seed) {}

  Attended forward(const Qkv& own) const {
    const Attended total{zeros_by_position(own.query, own.value.size(3)),
                         at::full(own.query.sizes().slice(0, 3), -INFINITY, wide(own.query))};
    Tiling tiling = new_tiling();
    go_round(own, [&](const Qkv& inputs, int step) {
      tiling.attend(inputs, sequence_.intervals_of(owner_at(step)), total);
    });
    return {total.output.to(own.query.scalar_type()), total.lse};
  }

  Qkv backward(const Qkv& own, const Attended& total, const at::Tensor& output_gradient) const {
    const at::Tensor query_gradient = zeros_by_position(own.query, own.query.size(3));
    Tiling tiling = new_tiling();
    KvBlock following;
    go_round(own, [&](const Qkv& inputs, int step) {
      KvBlock sums = block_for(own, step, wide(own.query));
      sums.flat.zero_();
      tiling.backward(inputs, sequence_.intervals_of(owner_at(step)), total, output_gradient,
                      {query_gradient, sums.key, sums.value});
      if (step > 0) {
        following.pending.wait();
        sums.flat.add_(following.flat);
      }
      following = size_ > 1 ? pass_on(sums, own, step) : sums;
    });
    following.pending.wait();
    return {query_gradient, following.key, following.value};
  }

 private:
  static at::TensorOptions wide(const at::Tensor& like) {
    return like.options().dtype(at::toOpMathType(like.scalar_type()));
  }

  // The result lies in memory as the caller's tensors do.
  static at::Tensor zeros_by_position(const at::Tensor& query, std::int64_t features) {
    return at::zeros({query.size(0), query.size(2), query.size(1), features}, wide(query))
        .transpose(1, 2);
  }

  Tiling new_tiling() const { return {mask_, scoring_, sequence_.intervals_of(rank_), seed_}; }
  // Whose keys this rank has at `step`.
  int owner_at(int step) const { return (rank_ + size_ - step) % size_; }

  KvBlock block_for(const Qkv& own, int step, at::TensorOptions options) const {
    const std::int64_t length = sequence_.size_of(owner_at(step));
    const Shape keys{own.key.size(0), own.key.size(1), length, own.key.size(3)};
    const Shape values{keys[0], keys[1], length, own.value.size(3)};
    const std::int64_t middle = c10::multiply_integers(keys);
    const at::Tensor flat = at::empty({middle + c10::multiply_integers(values)}, options);
    return {flat, flat.slice(0, 0, middle).view(keys), flat.slice(0, middle).view(values)};
  }

  // Starts sending the block of `step` to the next rank, and returns the one that is coming.
  KvBlock pass_on(const KvBlock& block, const Qkv& own, int step) const {
    KvBlock coming = block_for(own, step + 1, block.flat.options());
    comm::Group::Splits sent(size_);
    comm::Group::Splits received(size_);
    sent[(rank_ + 1) % size_] = block.flat.numel();
    received[owner_at(1)] = coming.flat.numel();
    const comm::ScopedLabel label("ring attention");
    coming.sent = block.flat;
    coming.pending = group_.value().start_all_to_all(coming.flat, block.flat, received, sent);
    return coming;
  }

  template <class Visit>
  void go_round(const Qkv& own, Visit visit) const {
    KvBlock here = block_for(own, 0, own.key.options());
    here.key.copy_(own.key);
    here.value.copy_(own.value);
    for (int step = 0; step < size_; ++step) {
      here.pending.wait();
      KvBlock coming = step + 1 < size_ ? pass_on(here, own, step) : KvBlock();
      visit(Qkv{own.query, here.key, here.value}, step);
      here = std::move(coming);
    }
  }

  Mask mask_;
  Scoring scoring_;
  Split sequence_;
  std::optional<comm::Group> group_;
  int rank_;
  int size_;
  std::uint64_t seed_;
};

// Converts between [samples, positions, heads, features] and the tiles' order. Kernels read rows in
// one piece.
at::Tensor swapped(const at::Tensor& tensor) {
  return (tensor.stride(3) == 1 ? tensor : tensor.contiguous()).transpose(1, 2);
}

struct RingAttention : torch::autograd::Function<RingAttention> {
  static at::Tensor forward(AutogradContext* context, const at::Tensor& query,
                            const at::Tensor& key, const at::Tensor& value,
                            const c10::intrusive_ptr<Ring>& ring) {
    const c10::impl::ExcludeDispatchKeyGuard no_autocast(c10::autocast_dispatch_keyset);
    const Attended total = ring->forward({swapped(query), swapped(key), swapped(value)});
    at::Tensor output = swapped(total.output).contiguous().variable_data();
    context->save_for_backward({query, key, value, output, total.lse});
    context->saved_data["ring"] = c10::IValue::make_capsule(ring);
    return output;
  }

  static variable_list backward(AutogradContext* context, const variable_list& arriving) {
    TORCH_CHECK_NOT_IMPLEMENTED(!at::GradMode::is_enabled(),
                                "context-parallel attention has no second derivative; call "
                                "backward without create_graph");
    const c10::impl::ExcludeDispatchKeyGuard no_autocast(c10::autocast_dispatch_keyset);
    const variable_list saved = context->get_saved_variables();
    const auto ring =
        c10::static_intrusive_pointer_cast<Ring>(context->saved_data["ring"].toCapsule());
    const auto [query, key, value] =
        ring->backward({swapped(saved[0]), swapped(saved[1]), swapped(saved[2])},
                       {swapped(saved[3]), saved[4]}, swapped(arriving[0]));
    const auto handed_back = [&](const at::Tensor& gradient) {
      return swapped(gradient).to(saved[0].scalar_type()).contiguous();
    };
    return {handed_back(query), handed_back(key), handed_back(value), {}};
  }
};

}  // namespace

at::Tensor ring_attention(const Qkv& inputs, const Mask& mask, const Scoring& scoring,
                          const Split& sequence, const std::optional<comm::Group>& group,
                          std::uint64_t seed) {
  return RingAttention::apply(inputs.query, inputs.key, inputs.value,
                              c10::make_intrusive<Ring>(mask, scoring, sequence, group, seed));
}

}  // namespace shardwise::nn
