#include "shardwise/moe/pass.h"

#include <algorithm>
#include <atomic>
#include <utility>
#include <vector>

#include <ATen/OpMathType.h>
#include <c10/core/InferenceMode.h>

#include "shardwise/device/memory.h"
#include "shardwise/kernels/experts.h"
#include "shardwise/moe/profile.h"
#include "shardwise/moe/workspace.h"
#include "shardwise/ops/product.h"

namespace shardwise::moe {
namespace {

using tasks::Kind;
using tiling::Tile;

// Makes the calling thread like the other workers, which have none of its modes.
class PlainMode {
  c10::InferenceMode no_inference_{false};
  at::AutoDispatchBelowADInplaceOrView untracked_;
  c10::impl::ExcludeDispatchKeyGuard unseen_{c10::python_ks | c10::autocast_dispatch_keyset};
};

at::Tensor rows_in(const at::Tensor& tensor, Interval rows) {
  return tensor.slice(0, rows.start, rows.stop);
}

kernels::Matrix matrix_of(const at::Tensor& tensor) {
  return {tensor.size(0), tensor.size(1), loop_dtype(tensor.scalar_type()).value()};
}

void multiply_into(const at::Tensor& result, const at::Tensor& left, const at::Tensor& right) {
  ops::add_product_(result, left, right, /*beta=*/0);
}

// Sets `sum` to `left` times `right`, or adds that.
void accumulate(const at::Tensor& sum, const at::Tensor& left, const at::Tensor& right,
                bool is_first) {
  ops::add_product_(sum, left, right, /*beta=*/is_first ? 0 : 1);
}

// The tensors in the workspace, over the tokens, rows and loans of all ranks.
struct Buffers {
  Buffers(Workspace& workspace, const Call& call, bool is_backward) {
    struct Slot {
      at::Tensor* tensor;
      Shape shape;
      at::ScalarType dtype;
    };
    const auto [experts, hidden, intermediate] = call.sizes;
    const std::int64_t rows = call.demand.rows();
    const std::int64_t loans = std::ssize(call.tiling.loans);
    const at::ScalarType wide = at::toOpMathType(call.dtype);
    std::vector<Slot> slots{{&tokens, {call.demand.tokens(), hidden}, call.dtype},
                            {&results, {rows, hidden}, call.dtype},
                            {&token_of_row, {rows}, at::kLong}};
    if (is_backward) {
      slots.insert(slots.end(), {{&gradients, {call.demand.tokens(), hidden}, call.dtype},
                                 {&scales, {rows}, wide},
                                 {&scale_gradients, {rows}, wide},
                                 {&gate_up_loans, {loans, 2 * intermediate, hidden}, wide},
                                 {&down_loans, {loans, hidden, intermediate}, wide}});
    }
    std::vector<std::size_t> offsets{0};
    for (const Slot& slot : slots) {
      const std::size_t bytes = c10::multiply_integers(slot.shape) * c10::elementSize(slot.dtype);
      offsets.push_back(offsets.back() + shm::round_up(bytes, shm::kPage));
    }
    std::byte* memory = workspace.buffers(offsets.back());
    for (std::size_t i = 0; i < slots.size(); ++i) {
      *slots[i].tensor = at::from_blob(memory + offsets[i], slots[i].shape, slots[i].dtype);
    }
  }

  at::Tensor tokens;
  at::Tensor results;  // Each row has its output here, or in backward the gradient of its token.
  at::Tensor token_of_row;
  at::Tensor gradients;  // These are the gradients of the tokens' outputs.
  at::Tensor scales;
  at::Tensor scale_gradients;
  at::Tensor gate_up_loans;  // Weight gradients on their way to the owners.
  at::Tensor down_loans;
};

class Pass {
 public:
  // A forward has no `gradient`. It writes the `tokens` of `outputs`.
  Pass(const Call& call, Operands operands, at::Tensor projections, at::Tensor gradient,
       Operands outputs)
      : call_(call),
        rank_(call.group.rank()),
        in_(std::move(operands)),
        projections_(std::move(projections)),
        gradient_(std::move(gradient)),
        out_(std::move(outputs)),
        workspace_(Workspace::of(call.group)),
        shared_(*workspace_, call, is_backward()),
        scratch_(call.tiling.tiles.size()) {
    in_.scales = in_.scales.to(at::toOpMathType(call.dtype)).contiguous();
  }

  void run(const tasks::Graph& graph) {
    for (const tasks::Task& task : graph.tasks) {
      if (is_on_tile(task.kind)) ++scratch_[task.item].tasks_left;
    }
    const std::string name = (is_backward() ? "the backward of " : "the forward of ") + call_.layer;
    workspace_->run(graph, name, [&](const tasks::Task& task, int worker) {
      const profile::Scope scope([&] { return describe(task, worker, name); });
      const PlainMode plain;
      if (is_on_tile(task.kind)) {
        Scratch& scratch = scratch_[task.item];
        compute(task.kind, call_.tiling.tiles[task.item], scratch.values);
        if (--scratch.tasks_left == 0) scratch.values = {};
      } else if (task.kind == Kind::kCollect) {
        collect(task.item, out_.gate_up, shared_.gate_up_loans);
        collect(task.item, out_.down, shared_.down_loans);
      } else if (task.kind == Kind::kPublish) {
        publish(tokens_of_block(task.item));
      } else {
        combine(tokens_of_block(task.item));
      }
    });
  }

 private:
  // What the tasks of a tile hand to each other.
  struct Values {
    at::Tensor tokens;
    at::Tensor gradients;
    at::Tensor projections;  // In backward these are the projections' gradients.
    at::Tensor hidden;
  };

  struct Scratch {
    Values values;
    std::atomic<int> tasks_left = 0;
  };

  bool is_backward() const { return gradient_.defined(); }

  Interval tokens_of_block(std::int64_t block) const {
    return {block * tasks::kBlockTokens,
            std::min((block + 1) * tasks::kBlockTokens, in_.tokens.size(0))};
  }

  void publish(Interval block) const {
    const std::int64_t first = call_.demand.tokens_of(rank_).start;
    const Interval place{first + block.start, first + block.stop};
    const at::Tensor rows = rows_in(call_.rows, block);
    auto* token_of_row = shared_.token_of_row.mutable_data_ptr<std::int64_t>();
    for (std::int64_t at = 0; const std::int64_t row : values_of(rows)) {
      token_of_row[row] = place.start + (at++ / rows.size(1));
    }
    rows_in(shared_.tokens, place).copy_(rows_in(in_.tokens, block));
    if (!is_backward()) return;
    rows_in(shared_.gradients, place).copy_(rows_in(gradient_, block));
    shared_.scales.index_copy_(0, rows.view(-1), rows_in(in_.scales, block).view(-1));
  }

  void combine(Interval block) const {
    const at::Tensor rows = rows_in(call_.rows, block);
    if (out_.tokens.defined()) {
      const at::Tensor sums = rows_in(out_.tokens, block);
      // In backward the scales are in the results already.
      kernels::sum_rows(sums.mutable_data_ptr(), shared_.results.const_data_ptr(), values_of(rows),
                        is_backward() ? nullptr : rows_in(in_.scales, block).const_data_ptr(),
                        matrix_of(sums));
    }
    if (is_backward()) {
      kernels::gather_rows(rows_in(out_.scales, block).mutable_data_ptr(),
                           shared_.scale_gradients.const_data_ptr(), values_of(rows),
                           out_.scales.element_size());
    }
  }

  void compute(Kind kind, const Tile& tile, Values& values) const {
    const auto weight = [&](const at::Tensor& stack) {
      return stack[tile.expert - in_.first_expert].to(call_.dtype);
    };
    const at::Tensor results = rows_in(shared_.results, tile.rows);
    switch (kind) {
      case Kind::kDispatch:
        values.tokens = fetch(shared_.tokens, tile);
        break;
      case Kind::kGateUp:
        values.projections = projections_.defined() ? projections_of(tile)
                                                    : matrix(tile, 2 * call_.sizes.intermediate);
        multiply_into(values.projections, std::exchange(values.tokens, {}),
                      weight(in_.gate_up).t());
        break;
      case Kind::kActivation:
        values.hidden = matrix(tile, call_.sizes.intermediate);
        kernels::packed_swiglu(values.hidden.mutable_data_ptr(),
                               values.projections.const_data_ptr(), matrix_of(values.hidden));
        break;
      case Kind::kDown:
        multiply_into(results, values.hidden, weight(in_.down).t());
        break;
      case Kind::kDispatchGradient:
        values.gradients = fetch(shared_.gradients, tile);
        break;
      case Kind::kDownInputGradient:
        values.hidden = matrix(tile, call_.sizes.intermediate);
        multiply_into(values.hidden, values.gradients, weight(in_.down));
        break;
      case Kind::kActivationGradient:
        values.projections = matrix(tile, 2 * call_.sizes.intermediate);
        kernels::packed_swiglu_backward(
            values.hidden.mutable_data_ptr(), projections_of(tile).const_data_ptr(),
            rows_in(shared_.scales, tile.rows).const_data_ptr(),
            values.projections.mutable_data_ptr(),
            rows_in(shared_.scale_gradients, tile.rows).mutable_data_ptr(),
            matrix_of(values.hidden));
        break;
      case Kind::kGateUpInputGradient:
        multiply_into(results, values.projections, weight(in_.gate_up));
        break;
      case Kind::kDownWeightGradient:
        accumulate(sum_of_share(tile, out_.down, shared_.down_loans),
                   std::exchange(values.gradients, {}).t(), values.hidden, tile.opens_share);
        break;
      case Kind::kGateUpWeightGradient:
        accumulate(sum_of_share(tile, out_.gate_up, shared_.gate_up_loans), values.projections.t(),
                   values.tokens, tile.opens_share);
        break;
      default:
        TORCH_INTERNAL_ASSERT(false, name_of(kind), " is no task of a tile");
    }
  }

  at::Tensor matrix(const Tile& tile, std::int64_t width) const {
    return at::empty({tile.rows.size(), width}, call_.dtype);
  }

  at::Tensor fetch(const at::Tensor& published, const Tile& tile) const {
    at::Tensor fetched = matrix(tile, call_.sizes.hidden);
    kernels::gather_rows(fetched.mutable_data_ptr(), published.const_data_ptr(),
                         values_of(rows_in(shared_.token_of_row, tile.rows)),
                         call_.sizes.hidden * fetched.element_size());
    return fetched;
  }

  at::Tensor projections_of(const Tile& tile) const {
    return projections_.narrow(0, tile.offset, tile.rows.size());
  }

  at::Tensor own_sum(std::int64_t expert, const at::Tensor& sums) const {
    return sums[expert - call_.demand.experts_of(rank_).start];
  }

  at::Tensor sum_of_share(const Tile& tile, const at::Tensor& sums, const at::Tensor& loans) const {
    return tile.loan ? loans[*tile.loan] : own_sum(tile.expert, sums);
  }

  void collect(std::int64_t expert, const at::Tensor& sums, const at::Tensor& loans) const {
    if (!sums.defined()) return;
    const at::Tensor sum = own_sum(expert, sums);
    bool is_begun = std::ranges::any_of(
        call_.tiling.tiles, [&](const Tile& tile) { return tile.expert == expert && !tile.loan; });
    for (std::int64_t loan = 0; loan < loans.size(0); ++loan) {
      if (call_.tiling.loans[loan] != expert) continue;
      std::exchange(is_begun, true) ? sum.add_(loans[loan]) : sum.copy_(loans[loan]);
    }
    if (!is_begun) sum.zero_();
  }

  profile::Span describe(const tasks::Task& task, int worker, const std::string& name) const {
    using enum profile::Activity;
    profile::Span span{std::string(name_of(task.kind)),
                       moves_data(task.kind) ? kMoving : kComputing, worker, name};
    if (task.kind == Kind::kCollect) span.expert = task.item;
    if (is_on_tile(task.kind)) {
      span.expert = call_.tiling.tiles[task.item].expert;
      span.rows = call_.tiling.tiles[task.item].rows.size();
    }
    return span;
  }

  const Call& call_;
  int rank_;
  Operands in_;
  at::Tensor projections_;
  at::Tensor gradient_;
  Operands out_;
  std::shared_ptr<Workspace> workspace_;
  Buffers shared_;
  std::vector<Scratch> scratch_;  // There is one for each tile.
};

}  // namespace

at::Tensor run_forward(const Call& call, const Operands& operands, const at::Tensor& projections) {
  at::Tensor output = at::empty(operands.tokens.sizes(), call.dtype);
  const PlainMode plain;
  Pass(call, operands, projections, {}, {.tokens = output})
      .run(tasks::forward(call.demand, call.tiling));
  return output;
}

Operands run_backward(const Call& call, const Operands& operands, const at::Tensor& projections,
                      const at::Tensor& gradient, tasks::Wanted wanted) {
  const PlainMode plain;
  const auto sums_for = [&](Shape shape) {
    shape[0] = call.demand.experts_of(call.group.rank()).size();
    return at::empty(shape, at::toOpMathType(call.dtype));
  };
  Operands gradients{.scales = at::empty(operands.scales.sizes(), at::toOpMathType(call.dtype))};
  if (wanted.tokens) gradients.tokens = at::empty(operands.tokens.sizes(), call.dtype);
  if (wanted.gate_up) gradients.gate_up = sums_for(call.sizes.gate_up());
  if (wanted.down) gradients.down = sums_for(call.sizes.down());
  Pass(call, operands, projections.contiguous(), gradient, gradients)
      .run(tasks::backward(call.demand, call.tiling, wanted));
  return gradients;
}

}  // namespace shardwise::moe
