#pragma once

#include <cstdint>
#include <functional>
#include <optional>
#include <string>
#include <vector>

#include <ATen/core/Tensor.h>
#include <torch/csrc/autograd/function.h>

#include "shardwise/compat/compat.h"

// Autograd nodes and hooks made from plain functions.
namespace shardwise::autograd {

using compat::NodePtr;
using torch::autograd::variable_list;
using Backward = std::function<variable_list(variable_list)>;

// Of the nodes that are ready, the engine runs the one with the highest sequence number first. By
// default that is the newest.
NodePtr make_node(std::string name, torch::autograd::edge_list next, Backward backward,
                  std::optional<std::uint64_t> sequence_number = std::nullopt);

// Returns `output`, which from now on sends its gradient to `input` through `backward`.
at::Tensor connect(const char* name, const at::Tensor& input, at::Tensor output,
                   std::function<at::Tensor(const at::Tensor&)> backward);

// This form is for a backward that communicates, and so must run, on zeros, where there is no
// gradient.
at::Tensor connect_always(const char* name, const at::Tensor& input, at::Tensor output,
                          std::function<at::Tensor(const at::Tensor&)> backward);

// Calls `callback` with the gradients whenever backward reaches `node`.
void before(torch::autograd::Node& node, std::function<void(const variable_list&)> callback);

// A *progress hook* only wants to know how far backward has come. Whoever runs a backward in parts
// calls it in each, at its node's turn.
using ProgressHook = std::function<void()>;
void add_progress_hook(torch::autograd::Node& node, ProgressHook progress_hook);
std::vector<ProgressHook> progress_hooks_of(torch::autograd::Node& node);

// From now on an in-place op on `tensor` raises if autograd would have to record it.
void forbid_tracked_writes(at::Tensor& tensor);

// The same memory as `tensor` with no history, whose in-place changes count as `owner`'s.
at::Tensor alias_versioned_by(const at::Tensor& tensor, const at::Tensor& owner);

}  // namespace shardwise::autograd
