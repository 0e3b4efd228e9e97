#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <vector>

#include <ATen/core/Tensor.h>

#include "shardwise/optim/matrices.h"
#include "shardwise/optim/matrix_exchange.h"
#include "shardwise/optim/newton_schulz.h"
#include "shardwise/recovery/journal.h"

namespace shardwise::optim {

struct MuonOptions {
  // The factor on the learning rate of a matrix, from its global shape.
  enum class Scaling : std::uint8_t {
    kOriginal,           // sqrt(max(1, rows / columns))
    kMatchRmsAdamW,      // 0.2 · sqrt(max(rows, columns))
    kSpectralUnclamped,  // sqrt(rows / columns)
  };

  double lr = 1e-3;
  double weight_decay = 0.1;
  double momentum = 0.95;
  bool nesterov = true;
  Scaling scaling = Scaling::kOriginal;
  NewtonSchulz iteration{};
  at::ScalarType ns_dtype = at::kFloat;  // What matrices travel in and are orthogonalised in.
  Reading reading{};
};

// What Muon keeps for one parameter. It is sharded as the parameter is.
struct MuonState {
  // Creates the state that is still missing.
  void complete(const at::Tensor& parameter);

  at::Tensor momentum_buffer;
  at::Tensor master;  // See Weight.
};

// Muon for plain tensors and DTensors on any meshes. Each matrix is orthogonalised by one rank of
// its mesh. The object keeps the plans and buffers from one step to the next.
class Muon {
 public:
  struct Settings {
    // What a rank orthogonalises between two exchanges, unless one matrix is larger.
    std::int64_t bucket_bytes = std::int64_t{32} * 1024 * 1024;
    // Ranks that all have the same plain parameters, and those on slices of this mesh, as under
    // DDP. Without it, those are a rank's or a slice's own.
    std::optional<DeviceMesh> replica_mesh{};
    // Needed for meshes that have more than one rank in several dimensions.
    GroupOfMesh group_of{};
  };

  struct Entry {
    at::Tensor parameter;
    at::Tensor gradient;
    MuonState state;
    const MuonOptions* options = nullptr;
  };

  Muon();
  explicit Muon(Settings settings);
  Muon(const Muon&) = delete;
  Muon& operator=(const Muon&) = delete;
  ~Muon();

  // Collective: the ranks of a mesh give its parameters in the same order, and leave the gradients
  // of the same ones undefined. Those are left alone.
  void step(std::span<const Entry> entries);

  // The same in the two phases of journaled.h, for parameters in fp32 on the CPU. The first writes
  // each orthogonalised direction to the redo log, and then drops its gradient. The second is not
  // collective. To find its way in the log it must get the same entries, with a state only for
  // those that had a gradient.
  void update_state(std::vector<Entry> entries, recovery::Journal& journal);
  void update_weights(std::span<const Entry> entries, recovery::Journal& journal);

 private:
  class MatrixGroup;

  // Gives each group its entries that are due, and returns the groups in the order of the entries.
  std::vector<MatrixGroup*> sort_into_groups(std::span<const Entry> entries,
                                             bool (*is_due)(const Entry&));
  // Does that for those with a gradient, and checks them. It changes no parameter and no state.
  std::vector<MatrixGroup*> prepare(std::span<const Entry> entries);
  MatrixGroup& group_for(const std::optional<DeviceMesh>& mesh, at::TensorOptions options);

  Settings settings_;
  std::vector<std::unique_ptr<MatrixGroup>> groups_;
};

}  // namespace shardwise::optim
