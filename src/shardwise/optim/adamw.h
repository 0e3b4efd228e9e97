#pragma once

#include <span>
#include <vector>

#include <ATen/core/Tensor.h>

#include "shardwise/recovery/journal.h"

namespace shardwise::optim {

struct AdamWOptions {
  double lr = 1e-3;
  double beta1 = 0.9;
  double beta2 = 0.999;
  double eps = 1e-8;
  double weight_decay = 1e-2;
  bool amsgrad = false;
  bool maximize = false;
};

// What AdamW keeps for one parameter, under the names that torch.optim.AdamW gives them.
struct AdamWState {
  // Creates the state that is still missing.
  void complete(const at::Tensor& parameter, bool amsgrad);

  at::Tensor step;  // A plain scalar.
  at::Tensor exp_avg;
  at::Tensor exp_avg_sq;
  at::Tensor max_exp_avg_sq;  // Undefined without amsgrad.
  at::Tensor master;          // See Weight.
};

struct AdamWEntry {
  at::Tensor parameter;
  at::Tensor gradient;
  AdamWState state;
};

// Updates each parameter in one fused pass over the local shards. Parameters may be plain tensors
// and DTensors on any meshes; one whose gradient is undefined is left alone. Communicates only for
// a gradient that is laid out unlike its parameter.
void adamw_step(std::span<const AdamWEntry> entries, const AdamWOptions& options);

// `adamw_step` in the two phases of journaled.h, with the same bits. The journal must guard the
// parameters and their state, in fp32. The second phase reads no gradient, and takes every entry.
void adamw_update_state(std::span<const AdamWEntry> entries, const AdamWOptions& options,
                        recovery::Journal& journal);
void adamw_update_weights(std::span<const AdamWEntry> entries, const AdamWOptions& options,
                          recovery::Journal& journal);

// An optimizer that keeps the state itself, and calls `adamw_step` with each parameter's `.grad`.
class AdamW {
 public:
  explicit AdamW(const std::vector<at::Tensor>& parameters, AdamWOptions options = {});

  void step();
  void zero_grad();

  AdamWOptions options;

 private:
  std::vector<AdamWEntry> entries_;
};

}  // namespace shardwise::optim
