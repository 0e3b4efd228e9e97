#include "shardwise/optim/muon.h"

#include <algorithm>
#include <cmath>
#include <optional>
#include <utility>

#include <c10/util/accumulate.h>
#include <c10/util/hash.h>

#include "shardwise/device/cpu_allocator.h"
#include "shardwise/device/memory.h"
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

// This rank's shard of a momentum, advanced by one step.
class Momentum {
 public:
  Momentum(const Muon::Entry& entry, recovery::Journal* journal)
      : options_(*entry.options),
        momentum_(entry.state.momentum_buffer, entry.parameter, at::MemoryFormat::Preserve),
        gradient_(shard_of(entry.gradient, entry.parameter)) {
    const at::Tensor& momentum = momentum_.values();
    const at::Tensor gradient = gradient_.to(momentum.scalar_type());
    if (journal == nullptr) {
      momentum.lerp_(gradient, 1 - options_.momentum);
    } else {
      copy_once(*journal, momentum, momentum.lerp(gradient, 1 - options_.momentum));
    }
    momentum_.commit();
  }

  at::Tensor direction(const plan::Box& box) const {
    at::Tensor momentum = select_box(momentum_.values(), box);
    if (!options_.nesterov) return momentum;
    return select_box(gradient_, box).to(momentum.scalar_type()).lerp(momentum, options_.momentum);
  }

  void drop_gradient() { gradient_.reset(); }

 private:
  const MuonOptions& options_;
  WritableShard momentum_;
  at::Tensor gradient_;
};

void descend(const at::Tensor& weight, const at::Tensor& orthogonal, const Matrix& matrix,
             const MuonOptions& options) {
  if (options.weight_decay != 0) weight.mul_(1 - (options.lr * options.weight_decay));
  weight.sub_(orthogonal.to(weight.device()), options.lr * scale_of(matrix, options.scaling));
}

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

  void set_members(std::vector<Member> members) {
    if (members != members_) plan_for(std::move(members));
  }

  void prepare() { exchange_.prepare(); }

  void step(std::span<const Entry> entries) const {
    std::vector<Weight> weights;
    for (const Member& member : members_) {
      const Entry& entry = entries[member.entry];
      weights.emplace_back(entry.parameter, entry.state.master, at::MemoryFormat::Preserve);
    }
    orthogonalize(advance(entries, nullptr), [&](const plan::Piece& piece, const auto& orthogonal) {
      const auto& [member, matrix] = job_of(piece);
      const at::Tensor weight = select_box(weights[member].values(), piece.in_shard);
      descend(weight, orthogonal, matrix, *entries[members_[member].entry].options);
    });
    for (const Weight& weight : weights) weight.commit();
  }

  // In these two, the group's part of the redo log begins at `start`.
  void update_state(std::span<Entry> entries, recovery::Journal& journal, std::size_t start) const {
    std::vector<Momentum> momenta = advance(entries, &journal);
    for (const Member& member : members_) entries[member.entry].gradient.reset();
    std::vector<std::size_t> received(members_.size());
    orthogonalize(momenta, [&](const plan::Piece& piece, const at::Tensor& orthogonal) {
      const std::size_t member = job_of(piece).member;
      const std::vector<LogRecord>& records = records_[member];
      if (++received[member] == records.size()) momenta[member].drop_gradient();
      const at::Tensor dense = orthogonal.contiguous();
      lend_cpu_cache(dense.nbytes());
      const std::size_t offset =
          start + std::ranges::find(records, &piece, &LogRecord::piece)->offset;
      journal.redo_log().write(offset, bytes_of(dense));
    });
  }

  void update_weights(std::span<const Entry> entries, recovery::Journal& journal,
                      std::size_t start) const {
    for (std::size_t member = 0; member < members_.size(); ++member) {
      const Entry& entry = entries[members_[member].entry];
      const at::Tensor weight = dtensor::local_of(entry.parameter);
      // Where a lost rank has already changed the weight, this gets values that `copy_once` skips.
      const at::Tensor result = weight.clone();
      for (const auto& [piece, offset] : records_[member]) {
        const plan::Box& box = piece->in_shard;
        const at::Tensor orthogonal = at::empty(plan::shape_of(box), options_);
        journal.redo_log().read(start + offset, writable_bytes_of(orthogonal));
        descend(select_box(result, box), orthogonal, job_of(*piece).matrix, *entry.options);
      }
      copy_once(journal, weight, result);
      entry.parameter.unsafeGetTensorImpl()->bump_version();
    }
  }

  std::size_t log_bytes() const { return log_bytes_; }

 private:
  struct Job {
    std::size_t member = 0;
    Matrix matrix;
  };

  // Where the redo log has the result for a piece.
  struct LogRecord {
    const plan::Piece* piece = nullptr;
    std::size_t offset = 0;
  };

  const Job& job_of(const plan::Piece& piece) const { return jobs_[piece.assignment.task]; }

  std::vector<Momentum> advance(std::span<const Entry> entries, recovery::Journal* journal) const {
    std::vector<Momentum> momenta;
    momenta.reserve(members_.size());
    for (const Member& member : members_) momenta.emplace_back(entries[member.entry], journal);
    return momenta;
  }

  void orthogonalize(const std::vector<Momentum>& momenta, MatrixExchange::Receive receive) const {
    exchange_.run({
        .supply =
            [&](const plan::Piece& piece) {
              return momenta[job_of(piece).member].direction(piece.in_shard);
            },
        .perform = [&](auto own, const at::Tensor& staging) { orthogonalize_all(own, staging); },
        .receive = std::move(receive),
    });
  }

  void plan_for(std::vector<Member> members) {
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

    records_.assign(members_.size(), {});
    log_bytes_ = 0;
    for (const plan::Piece* piece : exchange_.held()) {
      records_[job_of(*piece).member].push_back({piece, log_bytes_});
      log_bytes_ += plan::volume_of(piece->in_shard) * options_.dtype().itemsize();
    }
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
  std::vector<Job> jobs_;                        // There is one for each task.
  std::vector<std::vector<LogRecord>> records_;  // These are by member.
  std::size_t log_bytes_ = 0;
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

void Muon::step(std::span<const Entry> entries) {
  const at::NoGradGuard no_grad;
  const comm::OptimizerPhase phase;
  for (const MatrixGroup* group : prepare(entries)) group->step(entries);
}

void Muon::update_state(std::vector<Entry> entries, recovery::Journal& journal) {
  const at::NoGradGuard no_grad;
  const comm::OptimizerPhase phase;
  std::size_t start = 0;
  for (const MatrixGroup* group : prepare(entries)) {
    group->update_state(entries, journal, start);
    start += group->log_bytes();
  }
}

void Muon::update_weights(std::span<const Entry> entries, recovery::Journal& journal) {
  const at::NoGradGuard no_grad;
  const auto has_state = [](const Entry& entry) { return entry.state.momentum_buffer.defined(); };
  std::size_t start = 0;
  for (const MatrixGroup* group : sort_into_groups(entries, has_state)) {
    group->update_weights(entries, journal, start);
    start += group->log_bytes();
  }
  journal.redo_log().clear();
  take_back_cpu_cache();
}

std::vector<Muon::MatrixGroup*> Muon::sort_into_groups(std::span<const Entry> entries,
                                                       bool (*is_due)(const Entry&)) {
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
    if (!is_due(entries[i])) continue;
    work->members.push_back(
        {i, position, layout, parameter.sizes().vec(), options->reading, options->iteration});
  }
  std::vector<MatrixGroup*> groups;
  for (GroupWork& work : work_by_group) {
    groups.emplace_back(work.group)->set_members(std::move(work.members));
  }
  return groups;
}

std::vector<Muon::MatrixGroup*> Muon::prepare(std::span<const Entry> entries) {
  for (const auto& [parameter, gradient, state, options] : entries) {
    if (!gradient.defined()) continue;
    TORCH_CHECK_VALUE(!parameter.is_complex(), "Muon takes no complex parameters");
    check_inputs("Muon", parameter, gradient, {state.momentum_buffer}, state.master);
  }
  const auto has_gradient = [](const Entry& entry) { return entry.gradient.defined(); };
  std::vector<MatrixGroup*> groups = sort_into_groups(entries, has_gradient);
  for (MatrixGroup* group : groups) group->prepare();
  return groups;
}

Muon::MatrixGroup& Muon::group_for(const std::optional<DeviceMesh>& mesh,
                                   at::TensorOptions options) {
  for (const auto& group : groups_) {
    if (group->serves(mesh, options)) return *group;
  }
  return *groups_.emplace_back(std::make_unique<MatrixGroup>(mesh, options, settings_));
}

}  // namespace shardwise::optim
