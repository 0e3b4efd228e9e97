#include "shardwise/autograd/gradient_sums.h"

#include <utility>

#include <torch/csrc/autograd/functions/accumulate_grad.h>
#include <torch/csrc/autograd/generated/Functions.h>
#include <torch/csrc/autograd/graph_task.h>

namespace shardwise::autograd {
namespace {

using torch::autograd::Node;

struct SummingNode final : Node {
  using Node::Node;
  std::string name() const override { return label; }

  std::string label;
  Backward backward;
  std::function<GradientSum(std::uint32_t)> sum_for;

 protected:
  variable_list apply(variable_list&& gradients) override { return backward(std::move(gradients)); }
};

// AccumulateGrad holds this while it adds.
struct NodeMutex : Node {
  static std::mutex& of(Node& node) { return node.*&NodeMutex::mutex_; }
};

bool is_watched(Node& node) {
  return !node.pre_hooks().empty() || !node.post_hooks().empty() ||
         !node.tensor_pre_hooks().empty() || !node.retains_grad_hooks().empty() ||
         node.tensor_post_acc_grad_hooks() != nullptr;
}

template <class Find>
GradientSum through_transposes(const torch::autograd::Edge& edge, const Find& find) {
  Node* node = edge.function.get();
  if (node == nullptr || is_watched(*node)) return {};
  if (dynamic_cast<torch::autograd::generated::TBackward0*>(node) == nullptr) return find(edge);
  GradientSum beyond = through_transposes(node->next_edge(0), find);
  if (beyond.tensor.defined()) beyond.tensor = beyond.tensor.t();
  return beyond;
}

GradientSum plain_grad(const torch::autograd::Edge& edge) {
  const at::Tensor sum = unwatched_grad(edge);
  return {sum.defined() && !sum.unsafeGetTensorImpl()->is_python_dispatch() ? sum : at::Tensor()};
}

// Autocast gives a product a 16-bit copy of a weight in fp32, whose `.grad` can take the sum as is.
GradientSum sum_behind_cast(Node& cast) {
  const torch::autograd::Edge& edge = cast.next_edge(0);
  auto* leaf = dynamic_cast<torch::autograd::AccumulateGrad*>(edge.function.get());
  if (leaf == nullptr || is_watched(*leaf) || cast.input_metadata(0).dtype() != at::kBFloat16) {
    return {};
  }
  const at::Tensor& weight = leaf->variable;
  if (!weight.requires_grad() || !weight.is_cpu() || weight.dtype() != at::kFloat ||
      weight.unsafeGetTensorImpl()->is_python_dispatch()) {
    return {};
  }
  std::unique_lock lock(NodeMutex::of(*leaf));
  const bool is_empty = !weight.grad().defined();
  if (is_empty) weight.mutable_grad() = at::empty_like(weight);
  const at::Tensor sum = plain_grad(edge).tensor;
  return sum.defined() ? GradientSum{sum, is_empty, std::move(lock)} : GradientSum();
}

}  // namespace

at::Tensor grad_behind(const torch::autograd::Edge& edge) {
  return through_transposes(edge, plain_grad).tensor;
}

GradientSum take_sum_behind(const torch::autograd::Edge& edge) {
  return through_transposes(edge, [](const torch::autograd::Edge& last) {
    const auto* summing = dynamic_cast<SummingNode*>(last.function.get());
    if (summing != nullptr) return summing->sum_for(last.input_nr);
    if (dynamic_cast<torch::autograd::generated::ToCopyBackward0*>(last.function.get()) !=
        nullptr) {
      return sum_behind_cast(*last.function);
    }
    std::unique_lock lock(NodeMutex::of(*last.function));
    GradientSum sum = plain_grad(last);
    if (sum.tensor.defined()) sum.lock = std::move(lock);
    return sum;
  });
}

bool accumulates_gradients() {
  const auto* wanted = torch::autograd::get_current_graph_task_exec_info();
  return wanted != nullptr && wanted->empty() && !at::GradMode::is_enabled();
}

at::Tensor unwatched_grad(const torch::autograd::Edge& edge) {
  auto* leaf = dynamic_cast<torch::autograd::AccumulateGrad*>(edge.function.get());
  if (leaf == nullptr || !leaf->variable.requires_grad() || is_watched(*leaf)) return {};
  const at::Tensor& sum = leaf->variable.grad();
  const bool is_usual = sum.defined() && sum.layout() == at::kStrided && !sum.requires_grad() &&
                        sum.dtype() == leaf->variable.dtype();
  return is_usual ? sum : at::Tensor();
}

NodePtr make_summing_node(std::string name, torch::autograd::edge_list next, Backward backward,
                          std::function<GradientSum(std::uint32_t)> sum_for) {
  NodePtr node = compat::make_node<SummingNode>(std::move(next));
  auto& summing = static_cast<SummingNode&>(*node);
  summing.label = std::move(name);
  summing.backward = std::move(backward);
  summing.sum_for = std::move(sum_for);
  return node;
}

}  // namespace shardwise::autograd
