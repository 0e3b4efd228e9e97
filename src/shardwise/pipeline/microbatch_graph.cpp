#include "shardwise/pipeline/microbatch_graph.h"

#include <mutex>
#include <unordered_map>
#include <unordered_set>
#include <utility>

#include <torch/csrc/autograd/engine.h>
#include <torch/csrc/autograd/functions/utils.h>

#include "shardwise/pipeline/weight_gradients.h"

namespace shardwise::pipeline {
namespace {

using autograd::variable_list;
using torch::autograd::Edge;
using torch::autograd::edge_list;
using torch::autograd::Node;
using torch::autograd::SavedVariable;

// Each node that `roots` lead to, with those that have an edge to it.
using Parents = std::unordered_map<Node*, std::vector<Node*>>;

Parents parents_below(const edge_list& roots) {
  Parents parents;
  std::vector<Node*> pending;
  for (const Edge& root : roots) {
    if (parents.try_emplace(root.function.get()).second) pending.push_back(root.function.get());
  }
  while (!pending.empty()) {
    Node* node = pending.back();
    pending.pop_back();
    for (const Edge& edge : node->next_edges()) {
      if (!edge.is_valid()) continue;
      const auto [found, is_new] = parents.try_emplace(edge.function.get());
      found->second.push_back(node);
      if (is_new) pending.push_back(found->first);
    }
  }
  return parents;
}

// Where a backward starts.
struct Roots {
  edge_list edges;
  variable_list gradients;

  void add(Edge edge, at::Tensor gradient) {
    edges.push_back(std::move(edge));
    gradients.push_back(std::move(gradient));
  }

  void run() const {
    if (edges.empty()) return;
    // NOLINTNEXTLINE(bugprone-nondeterministic-pointer-iteration-order): each is on its own
    for (const auto& [node, parents] : parents_below(edges)) accumulate_in_place(*node);
    // The caller's autocast is around the whole step, and meant for its forwards.
    const c10::impl::ExcludeDispatchKeyGuard no_autocast(c10::autocast_dispatch_keyset);
    torch::autograd::Engine::get_default_engine().execute(
        edges, gradients, /*keep_graph=*/false, /*create_graph=*/false, /*accumulate_grad=*/true);
  }
};

Roots roots_of(edge_list outputs, const Tensors& gradients) {
  Roots roots;
  for (std::size_t i = 0; i < outputs.size(); ++i) {
    if (outputs[i].is_valid() && gradients.at(i).defined())
      roots.add(std::move(outputs[i]), gradients[i]);
  }
  return roots;
}

// The nodes on the ways from `roots` to `entry`.
std::unordered_set<Node*> nodes_between(const edge_list& roots, Node* entry) {
  Parents parents = parents_below(roots);
  std::unordered_set<Node*> between{entry};
  for (std::vector<Node*> pending{entry}; !pending.empty();) {
    const std::vector<Node*>& above = parents[pending.back()];
    pending.pop_back();
    for (Node* parent : above) {
      if (between.insert(parent).second) pending.push_back(parent);
    }
  }
  return between;
}

// Takes the place of an edge's node. The engine gives it the gradient in that one's shape.
class Catcher final : public Node {
 public:
  Catcher(const Edge& edge, std::function<void(const at::Tensor&)> keep) : keep_(std::move(keep)) {
    input_metadata_.push_back(edge.function->input_metadata(edge.input_nr));
  }

 protected:
  variable_list apply(variable_list&& gradients) override {
    if (gradients[0].defined()) keep_(gradients[0]);
    return {};
  }

 private:
  std::function<void(const at::Tensor&)> keep_;
};

}  // namespace

// The gradients that the first half of backward owes to the second.
class MicrobatchGraph::Deferrals : public std::enable_shared_from_this<Deferrals> {
 public:
  void add(const Edge& edge, std::uint64_t sequence_number, const at::Tensor& gradient) {
    add(edge, sequence_number, gradient.device(), [gradient] { return gradient; });
  }

  // From now on, what `node` would send along this edge comes here.
  void cut(Node& node, std::size_t index) {
    Edge& slot = node.next_edges()[index];
    const Edge edge = std::exchange(slot, {});
    const auto self = shared_from_this();
    const std::uint64_t number = node.sequence_nr();
    if (const auto product = Product::of(node, index)) {
      autograd::before(node, [=](const variable_list& gradients) {
        if (gradients[0].defined()) self->add(edge, number, *product, gradients[0]);
      });
    } else {
      const auto keep = [=](const at::Tensor& gradient) { self->add(edge, number, gradient); };
      slot = {compat::make_node<Catcher>(edge, keep), 0};
    }
  }

  // The second half repeats these hooks, so that fully_shard has a block's weights in place if it
  // recomputes the block.
  void repeat_progress_hooks(Node& node) {
    for (const autograd::ProgressHook& progress_hook : autograd::progress_hooks_of(node)) {
      add({}, node.sequence_nr(), node.input_metadata(0).device(), [progress_hook] {
        progress_hook();
        return at::Tensor();
      });
    }
  }

  Roots take() { return std::exchange(roots_, {}); }

 private:
  // The input is taken now, while recomputation has it. Saving it again lets it be offloaded.
  void add(const Edge& edge, std::uint64_t sequence_number, const Product& product,
           const at::Tensor& gradient) {
    const auto save = [](const at::Tensor& tensor) {
      return std::make_shared<SavedVariable>(tensor.detach(), /*is_output=*/false);
    };
    add(edge, sequence_number, gradient.device(),
        [=, input = save(product.take_input()), output = save(gradient)] {
          return product.weight_gradient(edge, input->unpack(), output->unpack());
        });
  }

  // The new node has the number of the one that it stands for, so each gradient is used before the
  // next is made.
  void add(const Edge& edge, std::uint64_t sequence_number, at::Device device,
           std::function<at::Tensor()> gradient) {
    auto give = [gradient = std::move(gradient)](const variable_list&) mutable {
      return variable_list{std::exchange(gradient, nullptr)()};
    };
    const auto node = autograd::make_node("Deferred", {edge}, std::move(give), sequence_number);
    const at::Tensor token = at::empty({0}, device);
    node->add_input_metadata(token);
    const std::scoped_lock lock(mutex_);
    roots_.add({node, 0}, token);
  }

  std::mutex mutex_;  // Autograd has a thread for each device.
  Roots roots_;
};

Tensors MicrobatchGraph::forward(Tensors inputs, const std::function<Tensors(Tensors)>& forward) {
  input_gradients_ = std::make_shared<Tensors>(inputs.size());
  std::vector<std::size_t> tracked;
  for (std::size_t i = 0; i < inputs.size(); ++i) {
    if (!inputs[i].defined() || !inputs[i].requires_grad()) continue;
    tracked.push_back(i);
    inputs[i] = inputs[i].detach();
  }
  // The inputs get a node in place of being leaves, so that the stage may change them in place.
  entry_ = autograd::make_node("StageInputs", {}, [tracked, kept = input_gradients_](auto arrived) {
    for (std::size_t i = 0; i < tracked.size(); ++i) (*kept)[tracked[i]] = std::move(arrived[i]);
    return variable_list{};
  });
  for (const std::size_t i : tracked) torch::autograd::set_history(inputs[i], entry_);

  Tensors outputs = forward(std::move(inputs));
  outputs_ = torch::autograd::collect_next_edges(outputs);
  return outputs;
}

Tensors MicrobatchGraph::backward(const Tensors& gradients) {
  roots_of(std::exchange(outputs_, {}), gradients).run();
  return std::move(*input_gradients_);
}

Tensors MicrobatchGraph::backward_to_inputs(const Tensors& gradients) {
  deferrals_ = std::make_shared<Deferrals>();
  const Roots all = roots_of(std::exchange(outputs_, {}), gradients);
  const std::unordered_set<Node*> leading_to_inputs = nodes_between(all.edges, entry_.get());
  // NOLINTNEXTLINE(bugprone-nondeterministic-pointer-iteration-order): the cuts are independent
  for (Node* node : leading_to_inputs) {
    deferrals_->repeat_progress_hooks(*node);
    for (std::size_t i = 0; i < node->num_outputs(); ++i) {
      const Edge& edge = node->next_edge(i);
      if (edge.is_valid() && !leading_to_inputs.contains(edge.function.get()))
        deferrals_->cut(*node, i);
    }
  }
  Roots now;
  for (std::size_t i = 0; i < all.edges.size(); ++i) {
    const Edge& root = all.edges[i];
    if (leading_to_inputs.contains(root.function.get())) {
      now.add(root, all.gradients[i]);
    } else {
      deferrals_->add(root, root.function->sequence_nr(), all.gradients[i]);
    }
  }
  now.run();
  return std::move(*input_gradients_);
}

void MicrobatchGraph::backward_to_weights() { deferrals_->take().run(); }

}  // namespace shardwise::pipeline
