#include "shardwise/comm/origin.h"

#include <cstdint>
#include <iterator>
#include <map>
#include <mutex>
#include <utility>

#include <ATen/SequenceNumber.h>
#include <torch/csrc/autograd/function.h>
#include <torch/csrc/autograd/graph_task.h>

namespace shardwise::comm {
namespace {

struct Origin {
  std::string label;
  std::string labelled_module;
  std::string running_module;
  bool is_optimizing = false;
};

thread_local Origin origin;

// Autograd numbers its nodes as they are made. This has the module that was running from each
// number on, which serves backward without a hook in the graph.
class Timeline {
 public:
  void record(const std::string& module) {
    constexpr std::size_t kLongest = 1U << 17U;
    const std::scoped_lock lock(mutex_);
    modules_[at::sequence_number::peek()] = module;
    if (modules_.size() > kLongest) modules_.erase(modules_.begin());
  }

  std::string maker_of(const torch::autograd::Node& node) const {
    const std::scoped_lock lock(mutex_);
    const auto after = modules_.upper_bound(node.sequence_nr());
    return after == modules_.begin() ? "" : std::prev(after)->second;
  }

 private:
  mutable std::mutex mutex_;
  std::map<std::uint64_t, std::string> modules_;
};

Timeline timeline;

}  // namespace

ScopedLabel::ScopedLabel(std::string label, std::string module)
    : outer_label_(std::exchange(origin.label, std::move(label))),
      outer_module_(origin.labelled_module) {
  if (!module.empty()) origin.labelled_module = std::move(module);
}

ScopedLabel::~ScopedLabel() {
  origin.label = std::move(outer_label_);
  origin.labelled_module = std::move(outer_module_);
}

bool set_optimizing(bool is_optimizing) {
  return std::exchange(origin.is_optimizing, is_optimizing);
}

void enter_module(std::string module) {
  timeline.record(module);
  origin.running_module = std::move(module);
}

const std::string& current_label() { return origin.label; }

std::string current_module() {
  if (!origin.labelled_module.empty()) return origin.labelled_module;
  const auto node = torch::autograd::get_current_node();
  return origin.running_module.empty() && node ? timeline.maker_of(*node) : origin.running_module;
}

const char* current_phase() {
  if (torch::autograd::get_current_graph_task_id() != -1) return "backward";
  // An optimizer's closure runs modules.
  return origin.is_optimizing && origin.running_module.empty() ? "optimizer" : "forward";
}

}  // namespace shardwise::comm
