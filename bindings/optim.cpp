#include <array>
#include <memory>
#include <tuple>
#include <utility>
#include <vector>

#include <pybind11/functional.h>

#include "bindings.h"
#include "shardwise/dtensor/dtensor.h"
#include "shardwise/optim/adamw.h"
#include "shardwise/optim/clip.h"
#include "shardwise/optim/muon.h"
#include "shardwise/optim/shards.h"

namespace shardwise::bindings {
namespace {

using optim::AdamWState;
using optim::Muon;
using optim::MuonOptions;
using optim::MuonState;
using recovery::Journal;

// Gives one of our DTensors over the shard of PyTorch's.
class Adopter {
 public:
  explicit Adopter(py::function adopt) : adopt_(std::move(adopt)) {}

  at::Tensor operator()(const at::Tensor& tensor) const {
    const bool is_foreign =
        tensor.unsafeGetTensorImpl()->is_python_dispatch() && !is_dtensor(tensor);
    return is_foreign ? adopt_(tensor).cast<at::Tensor>() : tensor;
  }

  // Use this for a tensor that is about to be written, since autograd would not see the write to
  // its shard.
  at::Tensor writable(const at::Tensor& tensor) const {
    at::Tensor adopted = (*this)(tensor);
    if (!adopted.is_same(tensor) && !tensor.is_inference()) {
      tensor.unsafeGetTensorImpl()->bump_version();
    }
    return adopted;
  }

 private:
  py::function adopt_;
};

template <class State>
using Field = std::pair<const char*, at::Tensor State::*>;

constexpr auto kAdamWFields = std::to_array<Field<AdamWState>>({
    {"step", &AdamWState::step},
    {"exp_avg", &AdamWState::exp_avg},
    {"exp_avg_sq", &AdamWState::exp_avg_sq},
    {"max_exp_avg_sq", &AdamWState::max_exp_avg_sq},
    {"master", &AdamWState::master},
});
constexpr auto kMuonFields = std::to_array<Field<MuonState>>({
    {"momentum_buffer", &MuonState::momentum_buffer},
    {"master", &MuonState::master},
});

// A Python optimizer keeps its state in dicts, where torch's state_dict finds it.
template <class State, std::size_t kCount, class... Arguments>
State complete_state(const py::dict& dict, const std::array<Field<State>, kCount>& fields,
                     const Adopter& adopt, const Arguments&... arguments) {
  State state;
  for (const auto& [name, field] : fields) {
    if (dict.contains(name)) state.*field = py::cast<at::Tensor>(dict[name]);
  }
  state.complete(arguments...);
  for (const auto& [name, field] : fields) {
    if ((state.*field).defined()) {
      dict[name] = state.*field;
      state.*field = adopt.writable(state.*field);
    } else {
      dict.attr("pop")(name, py::none());
    }
  }
  return state;
}

optim::AdamWOptions adamw_options_of(const py::dict& group) {
  const auto number = [](const py::object& value) -> double { return py::float_(value); };
  const py::object betas = group["betas"];
  return {number(group["lr"]),         number(betas[py::int_(0)]),    number(betas[py::int_(1)]),
          number(group["eps"]),        number(group["weight_decay"]), py::bool_(group["amsgrad"]),
          py::bool_(group["maximize"])};
}

// Binds a function that takes a group's parameters, which come with their state dicts.
template <class... Rest>
void bind_adamw(py::module_& module, const char* name,
                void (*update)(std::span<const optim::AdamWEntry>, const optim::AdamWOptions&,
                               Rest...)) {
  using Item = std::pair<at::Tensor, py::dict>;
  module.def(name, [update](const std::vector<Item>& items, py::function adopter,
                            const py::dict& group, Rest... rest) {
    const optim::AdamWOptions options = adamw_options_of(group);
    const Adopter adopt(std::move(adopter));
    std::vector<optim::AdamWEntry> entries;
    entries.reserve(items.size());
    for (const auto& [parameter, dict] : items) {
      entries.push_back({adopt.writable(parameter), adopt(parameter.grad()),
                         complete_state(dict, kAdamWFields, adopt, parameter, options.amsgrad)});
    }
    const py::gil_scoped_release without_gil;
    update(entries, options, rest...);
  });
}

// A parameter that is not due has no dict.
using MuonItems = std::vector<std::tuple<at::Tensor, std::optional<py::dict>, const MuonOptions*>>;

std::vector<Muon::Entry> entries_of(const MuonItems& items, py::function adopter) {
  const Adopter adopt(std::move(adopter));
  std::vector<Muon::Entry> entries;
  entries.reserve(items.size());
  for (const auto& [parameter, dict, options] : items) {
    if (dict) {
      entries.push_back({adopt.writable(parameter), adopt(parameter.grad()),
                         complete_state(*dict, kMuonFields, adopt, parameter), options});
    } else {
      entries.push_back({adopt(parameter), {}, {}, options});
    }
  }
  return entries;
}

void bind_muon(py::module_& module) {
  py::class_<Muon>(module, "Muon")
      .def(py::init([](std::int64_t bucket_bytes, std::optional<DeviceMesh> replica_mesh,
                       optim::GroupOfMesh group_of) {
        return std::make_unique<Muon>(
            Muon::Settings{bucket_bytes, std::move(replica_mesh), std::move(group_of)});
      }))
      .def("step",
           [](Muon& self, const MuonItems& items, py::function adopter) {
             const std::vector<Muon::Entry> entries = entries_of(items, std::move(adopter));
             const py::gil_scoped_release without_gil;
             self.step(entries);
           })
      .def("update_state",
           [](Muon& self, const MuonItems& items, py::function adopter, Journal& journal) {
             std::vector<Muon::Entry> entries = entries_of(items, std::move(adopter));
             for (const auto& item : items) std::get<at::Tensor>(item).mutable_grad().reset();
             const py::gil_scoped_release without_gil;
             self.update_state(std::move(entries), journal);
           })
      .def("update_weights",
           [](Muon& self, const MuonItems& items, py::function adopter, Journal& journal) {
             const std::vector<Muon::Entry> entries = entries_of(items, std::move(adopter));
             const py::gil_scoped_release without_gil;
             self.update_weights(entries, journal);
           });
}

}  // namespace

void bind_optim(py::module_& module) {
  bind_adamw(module, "adamw_step", &optim::adamw_step);
  bind_adamw(module, "adamw_update_state", &optim::adamw_update_state);
  bind_adamw(module, "adamw_update_weights", &optim::adamw_update_weights);
  bind_muon(module);

  module.def("wrap_shard", [](const at::Tensor& shard, const DeviceMesh& mesh,
                              const Placements& placements, const Shape& shape) {
    return optim::wrap_shard(shard, mesh, Layout::of(placements, shape, mesh.shape()), shape);
  });

  module.def("clip_grad_norm_",
             [](const std::vector<at::Tensor>& parameters, py::function adopter, double max_norm,
                double norm_type, bool error_if_nonfinite, const DeviceMesh* pipeline_mesh,
                const std::vector<at::Tensor>& copies) {
               const Adopter adopt(std::move(adopter));
               const auto adopted_gradients = [&](const std::vector<at::Tensor>& weights) {
                 std::vector<at::Tensor> gradients = gradients_of(weights);
                 for (at::Tensor& gradient : gradients) gradient = adopt.writable(gradient);
                 return gradients;
               };
               const std::vector<at::Tensor> gradients = adopted_gradients(parameters);
               std::optional<OtherStages> others;
               if (pipeline_mesh != nullptr) others = {*pipeline_mesh, adopted_gradients(copies)};
               const py::gil_scoped_release without_gil;
               return clip_norm_(gradients, max_norm, norm_type, error_if_nonfinite, others);
             });
}

}  // namespace shardwise::bindings
