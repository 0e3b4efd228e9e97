#pragma once

// Everything that differs between the supported versions of torch.

#include <memory>
#include <optional>
#include <string>
#include <utility>

#include <c10/core/StorageImpl.h>
#include <c10/util/intrusive_ptr.h>
#include <torch/csrc/autograd/function.h>

namespace shardwise::compat {

// This is a std::shared_ptr in older versions, and a c10::intrusive_ptr in newer ones.
using NodePtr = decltype(torch::autograd::Edge::function);

template <class Node, class... Arguments>
NodePtr make_node(Arguments&&... arguments) {
  if constexpr (std::is_base_of_v<c10::intrusive_ptr_target, Node>) {
    return c10::make_intrusive<Node>(std::forward<Arguments>(arguments)...);
  } else {
    return std::make_shared<Node>(std::forward<Arguments>(arguments)...);
  }
}

// c10d renamed its collectives on flat tensors.
template <class ProcessGroup, class... Arguments>
auto all_gather_flat(ProcessGroup& group, Arguments&&... arguments) {
  if constexpr (requires { &ProcessGroup::all_gather_single; }) {
    return group.all_gather_single(std::forward<Arguments>(arguments)...);
  } else {
    return group._allgather_base(std::forward<Arguments>(arguments)...);
  }
}

template <class ProcessGroup, class... Arguments>
auto reduce_scatter_flat(ProcessGroup& group, Arguments&&... arguments) {
  if constexpr (requires { &ProcessGroup::reduce_scatter_single; }) {
    return group.reduce_scatter_single(std::forward<Arguments>(arguments)...);
  } else {
    return group._reduce_scatter_base(std::forward<Arguments>(arguments)...);
  }
}

template <class ProcessGroup, class... Arguments>
auto all_to_all_flat(ProcessGroup& group, Arguments&&... arguments) {
  if constexpr (requires { &ProcessGroup::all_to_all_single; }) {
    return group.all_to_all_single(std::forward<Arguments>(arguments)...);
  } else {
    return group.alltoall_base(std::forward<Arguments>(arguments)...);
  }
}

// Makes reading `storage` raise `reason`, or allows it again. Returns false, having done nothing,
// on versions that could not allow it again.
template <class Storage>
bool forbid_reading(Storage& storage, std::optional<std::string> reason) {
  if constexpr (requires { storage.clear_data_ptr_access_error_msg_(); }) {
    if (reason) {
      storage.release_data_and_set_meta_custom_data_ptr_error_msg_(std::move(reason));
    } else {
      storage.clear_data_ptr_access_error_msg_();
    }
    return true;
  } else {
    return false;
  }
}

}  // namespace shardwise::compat
