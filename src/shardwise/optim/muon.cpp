#include "shardwise/optim/muon.h"

#include <algorithm>
#include <cmath>
#include <utility>

#include <c10/util/accumulate.h>
#include <c10/util/hash.h>

#include "shardwise/dtensor/impl.h"
#include "shardwise/optim/journaled.h"
#include "shardwise/optim/shards.h"

namespace shardwise::optim {
namespace {

double scale_of(const Matrix& matrix, MuonOptions::Scaling scaling) {
  const auto rows = static_cast<double>(matrix.rows);
  const auto columns = static_cast<double>(matrix.columns);
  if (scaling == MuonOptions::Scaling::kMatchRmsAdamW)
    return 0.2 * std::sqrt(std::max(rows, columns));
  if (scaling == MuonOptions::Scaling::kSpectralUnclamped) return std::sqrt(rows / columns);
  return std::sqrt(std::max(1.0, rows / columns));
}

// All that decides who orthogonalises a parameter's matrices.
struct Member {
  std::size_t entry = 0;
  // This is its index among the group's parameters, with or without a gradient.
  std::size_t position = 0;
  Layout layout;
  Shape shape;
  Reading reading;
  NewtonSchulz iteration;

  bool operator==(const Member&) const = default;
};

// One step on this rank's shard of a parameter. With a journal, the weight stays as it is.
class Update {
 public:
  Update(const Muon::Entry& entry, recovery::Journal* journal)
      : options_(*entry.options),
        weight_(entry.parameter, entry.state.master, at::MemoryFormat::Preserve),
        momentum_(entry.state.momentum_buffer, entry.parameter, at::MemoryFormat::Preserve),
        gradient_(shard_of(entry.gradient, entry.parameter)),
        result_(weight_.values()) {
    const at::Tensor& momentum = momentum_.values();
    const at::Tensor gradient = gradient_.to(momentum.scalar_type());
    if (journal == nullptr) {
      momentum.lerp_(gradient, 1 - options_.momentum);
      return;
    }
    assign(*journal, momentum, momentum.lerp(gradient, 1 - options_.momentum));
    // A box's gradient is not needed again once its result has come back.
    const bool is_reusable = gradient.is_contiguous() && gradient.storage().use_count() == 1;
    result_ = is_reusable ? gradient : at::empty_like(momentum);
  }

  const at::Tensor& result() const { return result_; }

  at::Tensor direction(const plan::Box& box) const {
    at::Tensor momentum = select_box(momentum_.values(), box);
    if (!options_.nesterov) return momentum;
    return select_box(gradient_, box).to(momentum.scalar_type()).lerp(momentum, options_.momentum);
  }

  void apply(const plan::Box& box, const at::Tensor& orthogonal, const Matrix& matrix) const {
    const at::Tensor weight = select_box(result_, box);
    if (!is_in_place()) weight.copy_(select_box(weight_.values(), box));
    if (options_.weight_decay != 0) weight.mul_(1 - (options_.lr * options_.weight_decay));
    weight.sub_(orthogonal.to(weight.device()), options_.lr * scale_of(matrix, options_.scaling));
  }

  void commit() const {
    if (is_in_place()) weight_.commit();
    momentum_.commit();
  }

 private:
  bool is_in_place() const { return result_.is_same(weight_.values()); }

  const MuonOptions& options_;
  Weight weight_;
  WritableShard momentum_;
  at::Tensor gradient_;
  at::Tensor result_;
};

// The mesh whose ranks share the work on a parameter, and its layout there.
std::pair<std::optional<DeviceMesh>, Layout> mesh_and_layout_of(
    const at::Tensor& parameter, const std::optional<DeviceMesh>& replicas) {
  const dtensor::DTensorImpl* impl = dtensor::impl_of(parameter);
  if (impl == nullptr) return {replicas, Layout()};
  const DeviceMesh& mesh = impl->contents().mesh;
  const Layout layout = shard_layout(parameter);
  const auto dims = replicas ? mesh.dims_in(*replicas) : std::nullopt;
  if (!dims) return {mesh, layout};
  return {replicas, layout.on(*dims)};
}

}  // namespace

// The parameters whose matrices can travel together: those of one mesh, device and `ns_dtype`.
class Muon::MatrixGroup {
 public:
  MatrixGroup(const std::optional<DeviceMesh>& mesh, at::TensorOptions options,
              const Settings& settings)
      : mesh_(mesh),
        options_(options),
        bucket_bytes_(settings.bucket_bytes),
        exchange_(mesh, options, settings.group_of) {}

  bool serves(const std::optional<DeviceMesh>& mesh, at::TensorOptions options) const {
    return mesh == mesh_ && options.type_equal(options_) && options.device() == options_.device();
  }

  // Changes no parameter and no state.
  void prepare(std::vector<Member> members) {
    if (members != members_) assign(std::move(members));
    exchange_.prepare();
  }

  // Puts the new shard of each member at its entry's index in `results`.
  void step(std::span<const Entry> entries, recovery::Journal* journal,
            std::span<at::Tensor> results) const {
    std::vector<Update> updates;
    updates.reserve(members_.size());
    for (const Member& member : members_) {
      results[member.entry] = updates.emplace_back(entries[member.entry], journal).result();
    }
    exchange_.run({
        .supply =
            [&](const plan::Piece& piece) {
              return updates[jobs_[piece.assignment.task].member].direction(piece.in_shard);
            },
        .perform = [&](auto own, const at::Tensor& staging) { orthogonalize_all(own, staging); },
        .receive =
            [&](const plan::Piece& piece, const at::Tensor& result) {
              const Job& job = jobs_[piece.assignment.task];
              updates[job.member].apply(piece.in_shard, result, job.matrix);
            },
    });
    for (const Update& update : updates) update.commit();
  }

 private:
  struct Job {
    std::size_t member = 0;
    Matrix matrix;
  };

  void assign(std::vector<Member> members) {
    std::vector<Job> jobs;
    std::vector<plan::Task> tasks;
    std::size_t hash = c10::get_hash(bucket_bytes_, options_.dtype().itemsize());
    for (std::size_t i = 0; i < members.size(); ++i) {
      const auto& [entry, position, layout, shape, reading, iteration] = members[i];
      // Other ranks may have parameters of their own in between, so `entry` is left out.
      hash = c10::get_hash(hash, position, to_string(layout), shape, reading.parts,
                           iteration.steps.size());
      for (Matrix& matrix : matrices_of(shape, reading)) {
        const double cost =
            orthogonalization_cost(matrix.rows, matrix.columns, iteration, options_);
        tasks.push_back({layout, shape, matrix.box, cost});
        jobs.push_back({i, std::move(matrix)});
      }
    }
    exchange_.assign(
        std::move(tasks), bucket_bytes_,
        c10::str("Muon's step on ", jobs.size(), " matrices, plan ", hash % 1'000'000));
    members_ = std::move(members);
    jobs_ = std::move(jobs);
  }

  // Neighbours in the staging buffer that are alike go as one batch.
  void orthogonalize_all(std::span<const plan::Assignment> own, const at::Tensor& staging) const {
    while (!own.empty()) {
      const Job& first = jobs_[own.front().task];
      const NewtonSchulz& iteration = members_[first.member].iteration;
      const auto unlike = std::ranges::find_if(own, [&](const plan::Assignment& assignment) {
        const Job& job = jobs_[assignment.task];
        return job.matrix.rows != first.matrix.rows || job.matrix.columns != first.matrix.columns ||
               members_[job.member].iteration != iteration;
      });
      const Shape shape{unlike - own.begin(), first.matrix.rows, first.matrix.columns};
      const at::Tensor flat = staging.narrow(0, own.front().offset, c10::multiply_integers(shape));
      orthogonalize_(flat.view(shape), iteration);
      own = own.subspan(shape[0]);
    }
  }

  std::optional<DeviceMesh> mesh_;
  at::TensorOptions options_;
  std::int64_t bucket_bytes_;
  MatrixExchange exchange_;
  std::vector<Member> members_;
  std::vector<Job> jobs_;  // There is one for each task.
};

void MuonState::complete(const at::Tensor& parameter) {
  if (!momentum_buffer.defined()) momentum_buffer = zero_state(parameter);
  complete_master(master, parameter);
}

Muon::Muon() = default;

Muon::Muon(Settings settings) : settings_(std::move(settings)) {
  TORCH_CHECK_VALUE(settings_.bucket_bytes > 0, "bucket_bytes must be positive, got ",
                    settings_.bucket_bytes);
}

Muon::~Muon() = default;

void Muon::step(std::span<const Entry> entries) { run(entries, nullptr); }

std::vector<at::Tensor> Muon::update_state(std::span<const Entry> entries,
                                           recovery::Journal& journal) {
  return run(entries, &journal);
}

std::vector<at::Tensor> Muon::run(std::span<const Entry> entries, recovery::Journal* journal) {
  const at::NoGradGuard no_grad;
  const comm::OptimizerPhase phase;
  struct GroupWork {
    MatrixGroup* group;
    std::vector<Member> members{};
    std::size_t parameters = 0;
  };
  // These are in the order of the entries, so that ranks meet on their meshes in one order.
  std::vector<GroupWork> work_by_group;
  for (std::size_t i = 0; i < entries.size(); ++i) {
    const auto& [parameter, gradient, state, options] = entries[i];
    const auto [mesh, layout] = mesh_and_layout_of(parameter, settings_.replica_mesh);
    const at::Device device = mesh ? mesh->device() : parameter.device();
    MatrixGroup* group = &group_for(mesh, at::TensorOptions(options->ns_dtype).device(device));
    auto work = std::ranges::find(work_by_group, group, &GroupWork::group);
    if (work == work_by_group.end()) work = work_by_group.insert(work, {group});
    const std::size_t position = work->parameters++;
    if (!gradient.defined()) continue;
    TORCH_CHECK_VALUE(!parameter.is_complex(), "Muon takes no complex parameters");
    check_inputs("Muon", parameter, gradient, {state.momentum_buffer}, state.master);
    work->members.push_back(
        {i, position, layout, parameter.sizes().vec(), options->reading, options->iteration});
  }
  for (GroupWork& work : work_by_group) work.group->prepare(std::move(work.members));
  std::vector<at::Tensor> results(entries.size());
  for (const GroupWork& work : work_by_group) work.group->step(entries, journal, results);
  return results;
}

Muon::MatrixGroup& Muon::group_for(const std::optional<DeviceMesh>& mesh,
                                   at::TensorOptions options) {
  for (const auto& group : groups_) {
    if (group->serves(mesh, options)) return *group;
  }
  return *groups_.emplace_back(std::make_unique<MatrixGroup>(mesh, options, settings_));
}

}  // namespace shardwise::optim
