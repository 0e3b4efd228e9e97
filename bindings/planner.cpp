// The planner's inputs are named tuples in Python, whose fields have the names of the structs'.

#include <type_traits>

#include "bindings.h"
#include "shardwise/plan/search.h"
#include "shardwise/shm/cgroups.h"
#include "shardwise/shm/memory_limit.h"

namespace shardwise::planner {
namespace {

namespace py = pybind11;
using namespace py::literals;

// Reads the fields of one Python object.
class Reader {
 public:
  explicit Reader(py::handle source) : source_(source) {}

  template <class Field>
  const Reader& operator()(const char* name, Field& field) const {
    Reader(source_.attr(name)).read(field);
    return *this;
  }

  template <class Value>
    requires std::is_arithmetic_v<Value>
  void read(Value& value) const {
    value = source_.cast<Value>();
  }

  template <class Value>
    requires std::is_enum_v<Value>
  void read(Value& value) const {
    value = static_cast<Value>(source_.cast<int>());
  }

  template <class Value>
  void read(std::optional<Value>& value) const {
    if (!source_.is_none()) read(value.emplace());
  }

  template <class Value>
  void read(std::vector<Value>& values) const {
    for (const py::handle item : source_) Reader(item).read(values.emplace_back());
  }

  void read(pipeline::Family& family) const {
    family = pipeline::family_named(source_.cast<std::string>());
  }

  void read(Allocation& to) const {
    (*this)("bytes", to.bytes)("born", to.born)("freed", to.freed);
    (*this)("scaling", to.scaling)("is_cheap", to.is_cheap);
  }

  void read(Operation& to) const {
    (*this)("kind", to.kind)("in_pass", to.pass)("scaling", to.scaling)("flops", to.flops);
    (*this)("bytes", to.bytes)("weight_bytes", to.weight_bytes)("keys", to.keys);
  }

  void read(Trace& to) const {
    (*this)("length", to.length)("allocations", to.allocations)("backward", to.backward);
    (*this)("operations", to.operations);
  }

  void read(Weight& to) const {
    (*this)("elements", to.elements)("stored_bytes", to.stored_bytes);
    (*this)("compute_bytes", to.compute_bytes)("is_trained", to.is_trained);
    (*this)("is_split", to.is_split)("is_expert", to.is_expert)("is_tied", to.is_tied);
    (*this)("short_side", to.short_side)("long_side", to.long_side);
  }

  void read(Part& to) const {
    (*this)("weights", to.weights)("usual", to.usual)("longest", to.longest)("sums", to.sums);
    (*this)("experts_per_token", to.experts_per_token);
  }

  void read(Head& to) const {
    (*this)("classes", to.classes)("is_fused", to.is_fused)("is_trained", to.is_trained);
    (*this)("probed_rows", to.probed_rows);
  }

  void read(Data& to) const {
    (*this)("global_batch", to.global_batch)("length", to.length)("longest", to.longest);
    (*this)("longest_evaluated", to.longest_evaluated)("rows", to.rows)("long_rows", to.long_rows);
    (*this)("long_length", to.long_length)("labels", to.labels)("keys", to.keys);
  }

  void read(Limits& to) const {
    (*this)("heads", to.heads)("experts", to.experts)("allows_ranks", to.allows_ranks);
    (*this)("allows_context", to.allows_context)("allows_recomputation", to.allows_recomputation);
    (*this)("recomputes_by_block", to.recomputes_by_block)("stage_costs", to.stage_costs);
  }

  void read(Buffers& to) const {
    (*this)("mapped", to.mapped)("muon_bucket", to.muon_bucket)("exported_file", to.exported_file);
  }

  void read(Workload& to) const {
    (*this)("prologue", to.prologue)("kinds", to.kinds)("blocks", to.blocks);
    (*this)("epilogue", to.epilogue)("head", to.head)("width", to.width);
    (*this)("element_bytes", to.element_bytes)("data", to.data)("limits", to.limits);
    (*this)("buffers", to.buffers)("recomputed_prologue", to.recomputed_prologue);
  }

  void read(Rates& to) const {
    (*this)("product", to.product)("frozen_product", to.frozen_product);
    (*this)("attention", to.attention)("weight_bytes", to.weight_bytes);
    (*this)("memory_bytes", to.memory_bytes)("operators", to.operators);
    (*this)("random_bytes", to.random_bytes)("offload_bytes", to.offload_bytes);
  }

  void read(Link& to) const { (*this)("bandwidth", to.bandwidth)("latency", to.latency); }

  void read(Speeds& to) const {
    (*this)("rates", to.rates)("within_host", to.within_host)("between_hosts", to.between_hosts);
  }

  void read(Cluster& to) const {
    (*this)("hosts", to.hosts)("ranks_per_host", to.ranks_per_host);
    (*this)("is_accelerator", to.is_accelerator)("memory", to.memory);
    (*this)("shared_bytes", to.shared_bytes)("rank_bytes", to.rank_bytes);
    (*this)("speeds", to.speeds)("nominal_speeds", to.nominal_speeds);
  }

  void read(Constraints& to) const {
    (*this)("pipeline", to.pipeline)("replicate", to.replicate)("shard", to.shard);
    (*this)("context", to.context)("tensor", to.tensor)("expert", to.expert);
    (*this)("schedule", to.schedule)("sequence", to.sequence)("pooled", to.pooled);
    (*this)("micro_batch", to.micro_batch)("recompute", to.recompute);
    (*this)("activation_budget", to.activation_budget)("may_offload", to.may_offload);
  }

 private:
  py::handle source_;
};

template <class Value>
Value read_from(py::handle source) {
  Value value;
  Reader(source).read(value);
  return value;
}

py::dict as_dict(const Strategy& one) {
  std::optional<std::int64_t> budget;
  if (one.activation_budget) budget = static_cast<std::int64_t>(*one.activation_budget);
  return py::dict("pipeline"_a = one.pipeline, "replicate"_a = one.replicate, "shard"_a = one.shard,
                  "context"_a = one.context, "tensor"_a = one.tensor, "expert"_a = one.expert,
                  "schedule"_a = pipeline::name_of(one.schedule), "sequence"_a = one.sequence,
                  "micro_batch"_a = one.micro_batch, "recompute"_a = one.recompute,
                  "activation_budget"_a = budget);
}

py::dict as_dict(const Memory& one) {
  return py::dict("weights"_a = one.weights, "gradients"_a = one.gradients,
                  "optimizer"_a = one.optimizer, "activations"_a = one.activations,
                  "other"_a = one.other);
}

py::list search_strategies(py::handle workload, py::handle clusters, py::handle constraints,
                           std::size_t count) {
  py::list found;
  for (const Estimate& one :
       search(read_from<Workload>(workload), read_from<std::vector<Cluster>>(clusters),
              read_from<Constraints>(constraints), count)) {
    found.append(py::make_tuple(one.cluster, as_dict(one.strategy), as_dict(one.memory),
                                one.memory.phase, one.step_seconds, one.fits));
  }
  return found;
}

}  // namespace
}  // namespace shardwise::planner

namespace shardwise::bindings {

void bind_planner(py::module_& module) {
  module.attr("MEMORY_MARGIN") = planner::kMemoryMargin;
  module.def("total_memory", [] { return shm::total_memory(); });
  module.def("cpu_quota", [] { return shm::cpu_quota(); });
  module.def("is_recomputed", &planner::is_recomputed);
  module.def(
      "search_strategies", &planner::search_strategies,
      "Returns, for each of the best layouts: its cluster's index, its strategy, its memory, "
      "the phase in which that peaks, the seconds of a step, and whether it fits.");
}

}  // namespace shardwise::bindings
