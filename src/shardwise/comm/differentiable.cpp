#include "shardwise/comm/differentiable.h"

#include <algorithm>
#include <tuple>
#include <utility>

#include <ATen/WrapDimUtils.h>
#include <c10/util/accumulate.h>
#include <torch/csrc/autograd/functions/utils.h>

#include "shardwise/autograd/nodes.h"

namespace shardwise::collectives {
namespace {

using Splits = Group::Splits;

// Runs `forward()` unseen by autograd, and gives its result the history `backward`. Ranks compare
// shapes through the label: the backend sees only how many elements there are.
template <class Forward, class Backward>
at::Tensor differentiable(const char* name, const at::Tensor& input, const std::string& label,
                          const Forward& forward, Backward backward) {
  at::Tensor output;
  {
    const at::NoGradGuard no_grad;
    const comm::ScopedLabel labelled(label);
    output = forward();
  }
  return autograd::connect_always(name, input, output.variable_data(), std::move(backward));
}

std::string shaped(const at::Tensor& tensor, const auto&... more) {
  return c10::str("a tensor of shape ", tensor.sizes(), more...);
}

std::int64_t checked_dim(const at::Tensor& tensor, std::int64_t dim) {
  TORCH_CHECK_VALUE(dim >= -tensor.dim() && dim < tensor.dim(), shaped(tensor),
                    " has no dimension ", dim);
  return at::maybe_wrap_dim(dim, tensor.dim());
}

void check_divides(const at::Tensor& tensor, std::int64_t dim, const Group& group) {
  TORCH_CHECK_VALUE(tensor.size(dim) % group.size() == 0, "dimension ", dim, " of ", shaped(tensor),
                    " does not divide among ", group.size(), " ranks; pad it to a multiple");
}

// These two move each rank's share of `dim` into a new leading dimension, and back.
at::Tensor deal(const at::Tensor& tensor, std::int64_t dim, const Group& group) {
  return tensor.unflatten(dim, {group.size(), tensor.size(dim) / group.size()}).movedim(dim, 0);
}

at::Tensor join(const at::Tensor& shares, std::int64_t dim) {
  return shares.movedim(0, dim).flatten(dim, dim + 1);
}

at::Tensor dense(const at::Tensor& tensor) {
  return tensor.resolve_conj().resolve_neg().contiguous();
}

at::Tensor all_reduce_extreme(const at::Tensor& tensor, const Group& group, Reduction op) {
  TORCH_CHECK_VALUE(!tensor.is_complex(), "complex numbers have no ", name_of(op));
  const bool needs_gradient = torch::autograd::compute_requires_grad(tensor);
  const auto is_winner = std::make_shared<at::Tensor>();
  const auto forward = [&] {
    at::Tensor result = tensor.clone(at::MemoryFormat::Contiguous);
    group.all_reduce(result, op);
    if (needs_gradient) *is_winner = tensor.eq(result).logical_or_(tensor.isnan());
    return result;
  };
  const auto backward = [is_winner, group](const at::Tensor& gradient) {
    const at::Tensor winners = all_reduce(is_winner->to(at::kInt), group);
    return at::where(*is_winner, all_reduce(gradient, group) / winners.clamp_min(1), 0);
  };
  return differentiable("AllReduceBackward", tensor, shaped(tensor), forward, backward);
}

void check_averageable(const at::Tensor& tensor, Reduction op) {
  TORCH_CHECK_VALUE(op != Reduction::kAvg || tensor.is_floating_point() || tensor.is_complex(),
                    "avg is not defined for ", tensor.scalar_type(),
                    "; convert the tensor to a "
                    "floating-point dtype");
}

// Splits as given, or even shares of `tensor`'s rows.
Splits checked_splits(Splits splits, const at::Tensor& tensor, const Group& group) {
  if (splits.empty()) {
    check_divides(tensor, checked_dim(tensor, 0), group);
    splits.assign(group.size(), tensor.size(0) / group.size());
  }
  TORCH_CHECK_VALUE(std::ssize(splits) == group.size() && std::ranges::min(splits) >= 0,
                    "splits must give a count of rows for each of ", group.size(), " ranks, got ",
                    at::IntArrayRef(splits));
  return splits;
}

// How many rows come from each rank, and go to each.
struct Route {
  Splits received;
  Splits sent;
  Group group;

  Route reversed() const { return {sent, received, group}; }

  std::pair<at::Tensor, comm::Pending> start(const at::Tensor& tensor, bool is_async) const {
    const at::NoGradGuard no_grad;
    const comm::ScopedLabel label(c10::str("rows of shape ", tensor.sizes().slice(1)));
    std::vector<std::int64_t> shape = tensor.sizes().vec();
    shape[0] = c10::sum_integers(received);
    const at::Tensor output = at::empty(shape, tensor.options());
    return {output, group.start_all_to_all(output, dense(tensor), received, sent, is_async)};
  }
};

Route route_of(const at::Tensor& tensor, Splits output_splits, Splits input_splits,
               const Group& group) {
  Route route{checked_splits(std::move(output_splits), tensor, group),
              checked_splits(std::move(input_splits), tensor, group), group};
  TORCH_CHECK_VALUE(c10::sum_integers(route.sent) == tensor.size(checked_dim(tensor, 0)),
                    "the input splits ", at::IntArrayRef(route.sent),
                    " do not add up to the rows of ", shaped(tensor));
  return route;
}

at::Tensor send_rows(const at::Tensor& tensor, const Route& route) {
  const auto [output, pending] = route.start(tensor, /*is_async=*/false);
  pending.wait();
  return autograd::connect_always(
      "AllToAllSingleBackward", tensor, output.variable_data(),
      [back = route.reversed()](const at::Tensor& gradient) { return send_rows(gradient, back); });
}

}  // namespace

at::Tensor all_gather(const at::Tensor& tensor, std::int64_t dim, const Group& group) {
  dim = checked_dim(tensor, dim);
  return differentiable(
      "AllGatherBackward", tensor, shaped(tensor, ", along ", dim),
      [&] { return join(group.all_gather(dense(tensor)), dim); },
      [dim, group](const at::Tensor& gradient) { return reduce_scatter(gradient, dim, group); });
}

at::Tensor all_reduce(const at::Tensor& tensor, const Group& group, Reduction op) {
  if (op == Reduction::kMax || op == Reduction::kMin) return all_reduce_extreme(tensor, group, op);
  check_averageable(tensor, op);
  const auto forward = [&] {
    at::Tensor result = tensor.clone(at::MemoryFormat::Contiguous);
    group.all_reduce(result, op);
    return result;
  };
  return differentiable(
      "AllReduceBackward", tensor, shaped(tensor, ", ", name_of(op)), forward,
      [group, op](const at::Tensor& gradient) { return all_reduce(gradient, group, op); });
}

at::Tensor reduce_scatter(const at::Tensor& tensor, std::int64_t dim, const Group& group,
                          Reduction op) {
  dim = checked_dim(tensor, dim);
  check_divides(tensor, dim, group);
  if (op == Reduction::kMax || op == Reduction::kMin) {
    // Backward needs the whole result on every rank anyway, to find the winners.
    const at::Tensor whole = all_reduce_extreme(tensor, group, op);
    return deal(whole, dim, group)[group.rank()].clone(at::MemoryFormat::Contiguous);
  }
  check_averageable(tensor, op);
  return differentiable(
      "ReduceScatterBackward", tensor, shaped(tensor, ", along ", dim, ", ", name_of(op)),
      [&] { return group.reduce_scatter(dense(deal(tensor, dim, group)), op); },
      [dim, group, op](const at::Tensor& gradient) {
        return all_gather(op == Reduction::kAvg ? gradient / group.size() : gradient, dim, group);
      });
}

at::Tensor all_to_all(const at::Tensor& tensor, std::int64_t split_dim, std::int64_t concat_dim,
                      const Group& group) {
  split_dim = checked_dim(tensor, split_dim);
  concat_dim = checked_dim(tensor, concat_dim);
  check_divides(tensor, split_dim, group);
  const auto forward = [&] {
    const at::Tensor sent = dense(deal(tensor, split_dim, group));
    const at::Tensor received = at::empty(sent.sizes(), sent.options());
    group.all_to_all(received, sent);
    return join(received, concat_dim);
  };
  return differentiable("AllToAllBackward", tensor,
                        shaped(tensor, ", from ", split_dim, " to ", concat_dim), forward,
                        [=](const at::Tensor& gradient) {
                          // NOLINTNEXTLINE(*-suspicious-call-argument): the way back
                          return all_to_all(gradient, concat_dim, split_dim, group);
                        });
}

at::Tensor all_to_all_single(const at::Tensor& tensor, Splits output_splits, Splits input_splits,
                             const Group& group) {
  return send_rows(tensor,
                   route_of(tensor, std::move(output_splits), std::move(input_splits), group));
}

// Two nodes stand for the call. Backward sends the gradient at the later one, and waits for it at
// the earlier.
AsyncAllToAll::AsyncAllToAll(const at::Tensor& tensor, Splits output_splits, Splits input_splits,
                             const Group& group) {
  const Route route = route_of(tensor, std::move(output_splits), std::move(input_splits), group);
  const auto returning = std::make_shared<comm::Pending>();
  const auto arrive = [returning](const at::Tensor& gradient) {
    std::exchange(*returning, {}).wait();
    return gradient;
  };
  started_ = autograd::connect("AllToAllStartBackward", tensor, tensor.variable_data(), arrive);
  depart_ = [returning, back = route.reversed()](const at::Tensor& gradient) {
    if (at::GradMode::is_enabled()) return send_rows(gradient, back);
    at::Tensor result;
    std::tie(result, *returning) = back.start(gradient, /*is_async=*/true);
    return result;
  };
  std::tie(output_, pending_) = route.start(tensor, /*is_async=*/true);
}

at::Tensor AsyncAllToAll::wait() {
  if (!started_.defined()) return output_;
  pending_.wait();
  output_ = autograd::connect_always("AllToAllWaitBackward", std::exchange(started_, {}),
                                     output_.variable_data(), std::move(depart_));
  return output_;
}

}  // namespace shardwise::collectives
