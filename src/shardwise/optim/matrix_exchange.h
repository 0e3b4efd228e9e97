#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include <ATen/core/Tensor.h>

#include "shardwise/dtensor/device_mesh.h"
#include "shardwise/plan/ownership.h"

namespace shardwise::optim {

// A group of all the ranks of a mesh, in ascending order. It is asked for on all of them together.
using GroupOfMesh = std::function<comm::Group(const DeviceMesh&)>;

// The elements of `tensor` in `box`, as a view.
at::Tensor select_box(const at::Tensor& tensor, const plan::Box& box);

// Moves matrices to their owners and the results back, as plan/ownership.h has planned, a bucket at
// a time. Within a host the staging buffers are shared memory, which the holders write and read in
// place. Otherwise it takes an all-to-all each way.
class MatrixExchange {
 public:
  using Receive = std::function<void(const plan::Piece&, const at::Tensor& result)>;

  struct Work {
    // This rank's values for a piece.
    std::function<at::Tensor(const plan::Piece&)> supply;
    // Replaces the tasks in this rank's staging buffer by their results.
    std::function<void(std::span<const plan::Assignment>, const at::Tensor& staging)> perform;
    Receive receive;
  };

  // Without a mesh, this rank works alone. `options` are those of the staging buffers.
  MatrixExchange(std::optional<DeviceMesh> mesh, at::TensorOptions options, GroupOfMesh group_of);

  // The ranks must give the same tasks. The shardwise backend checks that by the `label`.
  void assign(std::vector<plan::Task> tasks, std::int64_t bucket_bytes, std::string label);
  // The pieces that `run` gives to `receive`, a bucket after the other. They last until `assign`.
  std::vector<const plan::Piece*> held() const;
  // Both are collective if anything travels. `prepare` raises if the ranks' labels differ.
  void prepare();
  void run(const Work& work) const;

 private:
  struct Round {
    std::vector<plan::Assignment> own;
    plan::TransferPlan transfers;
    std::int64_t staging_size = 0;
    bool gathers = false;
    bool scatters = false;
  };

  const comm::Group& group() const { return group_.value(); }
  void run_in_shared_memory(const Round& round, const Work& work) const;
  void run_by_messages(const Round& round, const Work& work) const;
  at::Tensor place_of(const plan::Piece& piece, const at::Tensor& staging) const;

  std::optional<DeviceMesh> mesh_;
  at::TensorOptions options_;
  GroupOfMesh group_of_;
  int rank_ = 0;  // This is the rank's place in the mesh.

  std::string label_;
  std::vector<plan::Task> tasks_;
  std::vector<Round> rounds_;
  // This is the size of the fullest staging buffer in any round that travels.
  std::int64_t travelling_size_ = 0;

  std::optional<comm::Group> group_;
  std::vector<int> members_;           // The rank in the group, for each in the mesh.
  at::Tensor shared_staging_buffers_;  // A row for each rank of the mesh.
};

}  // namespace shardwise::optim
