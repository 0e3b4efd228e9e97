// Trains one MLP with tensor parallelism, with FSDP, and whole on each rank, and compares the
// three.
//
//   torchrun --no-python --nproc-per-node 2 train_mlp

#include <exception>
#include <iostream>
#include <vector>

#include <ATen/ATen.h>

#include "shardwise/comm/world.h"
#include "shardwise/dtensor/dtensor.h"
#include "shardwise/fsdp/unit.h"
#include "shardwise/optim/adamw.h"
#include "shardwise/optim/clip.h"

namespace sw = shardwise;

namespace {

constexpr std::int64_t kSteps = 100;
constexpr std::int64_t kSamplesPerRank = 16;
constexpr std::int64_t kWidth = 8;
constexpr std::int64_t kHidden = 71;

// The same code serves plain tensors and DTensors.
struct Mlp {
  at::Tensor up;
  at::Tensor bias;
  at::Tensor down;

  // Equal on all ranks.
  static Mlp initial() {
    at::manual_seed(0);
    return {(at::randn({kHidden, kWidth}) / 3).requires_grad_(),
            at::zeros({kHidden}).requires_grad_(),
            (at::randn({kWidth, kHidden}) / 8).requires_grad_()};
  }

  std::vector<at::Tensor> parameters() const { return {up, bias, down}; }

  at::Tensor loss(const at::Tensor& x) const {
    return (at::linear(at::gelu(at::linear(x, up, bias)), down) - x.sin()).square().mean();
  }
};

template <class LossOf>
void train(const Mlp& model, const at::Tensor& batches, const LossOf& loss_of) {
  sw::optim::AdamW optimizer(model.parameters(), {.lr = 0.01});
  for (const at::Tensor& batch : batches.unbind()) {
    loss_of(batch).backward();
    sw::clip_grad_norm_(model.parameters(), 1.0);
    optimizer.step();
    optimizer.zero_grad();
  }
}

Mlp train_whole(const at::Tensor& batches) {
  Mlp model = Mlp::initial();
  train(model, batches, [&](const at::Tensor& batch) { return model.loss(batch); });
  return model;
}

// Each rank has some of the hidden units, and sees all samples.
Mlp train_tensor_parallel(const at::Tensor& batches, const sw::DeviceMesh& mesh) {
  const Mlp whole = Mlp::initial();
  Mlp model{sw::distribute_tensor(whole.up, mesh, {sw::Shard{0}}),
            sw::distribute_tensor(whole.bias, mesh, {sw::Shard{0}}),
            sw::distribute_tensor(whole.down, mesh, {sw::Shard{1}})};
  train(model, batches, [&](const at::Tensor& batch) { return model.loss(batch); });
  return model;
}

// Each rank has some of the samples, and sees whole weights while it is inside the unit.
Mlp train_fsdp(const at::Tensor& batches, const sw::DeviceMesh& mesh) {
  Mlp model = Mlp::initial();
  const auto unit = sw::fsdp::fully_shard("mlp", {model.up, model.bias, model.down}, mesh);
  const at::Tensor own = batches.chunk(mesh.shape()[0], 1)[mesh.coordinate()[0]];
  train(model, own,
        [&](const at::Tensor& batch) { return unit->run([&] { return model.loss(batch); }); });
  return model;
}

bool run() {
  sw::comm::World world;
  const sw::DeviceMesh mesh = sw::init_device_mesh(world, {world.size()});
  at::manual_seed(1);
  const at::Tensor batches = at::randn({kSteps, kSamplesPerRank * world.size(), kWidth});
  const Mlp expected = train_whole(batches);

  const auto report = [&](const char* name, const Mlp& sharded) {
    const at::NoGradGuard no_grad;
    const Mlp model{sw::full_tensor(sharded.up), sw::full_tensor(sharded.bias),
                    sw::full_tensor(sharded.down)};
    const auto difference = (model.up - expected.up).abs().max().item<double>();
    if (world.rank() == 0) {
      std::cout << name << ", " << world.size() << " rank(s): loss "
                << Mlp::initial().loss(batches[0]).item() << " -> " << model.loss(batches[0]).item()
                << ", weights within " << difference << " of one process's\n";
    }
    return difference < 1e-4;
  };
  const bool is_right = report("tensor parallel", train_tensor_parallel(batches, mesh));
  return report("FSDP", train_fsdp(batches, mesh)) && is_right;
}

}  // namespace

int main() {
  try {
    return run() ? 0 : 1;
  } catch (const std::exception& error) {
    std::cerr << error.what() << '\n';
    return 1;
  }
}
