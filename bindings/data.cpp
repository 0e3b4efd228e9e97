#include <algorithm>

#include <ATen/ops/empty.h>

#include "arguments.h"
#include "bindings.h"
#include "shardwise/kernels/random.h"
#include "shardwise/plan/batching.h"
#include "shardwise/plan/holdout.h"
#include "shardwise/plan/learning_rate.h"
#include "shardwise/plan/packing.h"
#include "shardwise/plan/sampler.h"

namespace shardwise::bindings {
namespace {

std::vector<py::bytes> bytes_of_rows(const std::vector<packing::Row>& rows) {
  std::vector<py::bytes> result;
  result.reserve(rows.size());
  for (const packing::Row& row : rows) {
    result.emplace_back(reinterpret_cast<const char*>(row.data()), std::span(row).size_bytes());
  }
  return result;
}

packing::Rows rows_in(const at::Tensor& matrix) {
  TORCH_CHECK_VALUE(matrix.dim() == 2 && matrix.is_cpu() && matrix.scalar_type() == at::kInt,
                    "expected an int32 matrix on the CPU, got a ", matrix.toString(), " of shape ",
                    matrix.sizes());
  const at::Tensor dense = matrix.contiguous();
  const auto* tokens = static_cast<const packing::Token*>(dense.const_data_ptr());
  packing::Rows rows(dense.size(0));
  for (packing::Row& row : rows) {
    row.assign(tokens, tokens + dense.size(1));
    tokens += row.size();
  }
  return rows;
}

at::Tensor matrix_of(const packing::Rows& rows) {
  at::Tensor matrix = at::empty({std::ssize(rows), std::ssize(rows.front())}, at::kInt);
  auto* tokens = static_cast<packing::Token*>(matrix.mutable_data_ptr());
  for (const packing::Row& row : rows) tokens = std::ranges::copy(row, tokens).out;
  return matrix;
}

void bind_batching(py::module_& module) {
  using packing::Batching;
  py::enum_<Batching>(module, "Batching")
      .value("PACKED", Batching::kPacked)
      .value("PADDED", Batching::kPadded)
      .value("UNPADDED", Batching::kUnpadded);

  module.def("microbatches_for_rank", [](const at::Tensor& batch, Batching batching,
                                         std::size_t length, const py::int_& size, std::size_t rank,
                                         std::size_t ranks, double picture_cost) {
    std::vector<at::Tensor> microbatches;
    std::ranges::transform(microbatches_for_rank(rows_in(batch), batching, length, saturated(size),
                                                 rank, ranks, picture_cost),
                           std::back_inserter(microbatches), matrix_of);
    return microbatches;
  });
  module.def("count_microbatches", [](std::size_t rows, const py::int_& size, std::size_t ranks) {
    return packing::count_microbatches(rows, saturated(size), ranks);
  });
  module.def("documents_in", [](const at::Tensor& rows) {
    std::vector<at::Tensor> documents;
    for (const packing::Row& document : packing::split_documents(rows_in(rows))) {
      documents.push_back(matrix_of({document})[0]);
    }
    return documents;
  });
}

void bind_sampler(py::module_& module) {
  using packing::Mixture;
  using packing::Sampler;
  using Limit = std::optional<std::int64_t>;
  py::class_<Mixture>(module, "Mixture")
      .def(py::init<const std::vector<std::int64_t>&, const std::vector<double>&>())
      .def_property_readonly("epoch_rows", &Mixture::epoch_rows)
      .def_property_readonly("shares", &Mixture::shares);
  py::class_<Sampler>(module, "Sampler")
      .def(py::init<Mixture, std::int64_t, std::uint64_t, Limit, Limit>())
      .def_readonly("mixture", &Sampler::mixture)
      .def("next_batch", &Sampler::next_batch)
      .def("last_step", &Sampler::last_step);
  module.def("held_out", [](const py::buffer& digests, std::size_t count, std::uint64_t seed) {
    const py::buffer_info info = digests.request();
    const std::span values(static_cast<const std::uint64_t*>(info.ptr), info.size);
    return packing::held_out(values, count, seed);
  });
}

}  // namespace

void bind_data(py::module_& module) {
  using packing::Packer;
  bind_batching(module);
  bind_sampler(module);
  py::class_<RateSchedule>(module, "RateSchedule")
      .def(py::init<double, double, std::int64_t, std::int64_t, bool>())
      .def("at", &RateSchedule::at);
  module.attr("LABELLED") = packing::kLabelled;
  module.attr("DOCUMENT_START") = packing::kDocumentStart;
  module.attr("PICTURE") = packing::kPicture;
  module.attr("ID_BITS") = packing::kIdBits;
  // The same bits, as an int32 tensor holds them.
  module.attr("PADDING") = static_cast<std::int32_t>(packing::kPadding);

  py::class_<Packer>(module, "Packer", "Takes contiguous int32, and returns each row's bytes.")
      .def(py::init<std::size_t>())
      .def(
          "add",
          [](Packer& packer, const py::buffer& buffer, bool whole) {
            const py::buffer_info info = buffer.request();
            const std::span tokens(static_cast<const packing::Token*>(info.ptr), info.size);
            return bytes_of_rows(whole ? packer.add_whole(tokens) : packer.add_text(tokens));
          },
          py::arg("tokens"), py::kw_only(), py::arg("whole"))
      .def("finish", [](Packer& packer) { return bytes_of_rows(packer.finish()); });

  module.def("shuffled", &kernels::shuffled, "Which of `count` rows comes after `position` others.",
             py::arg("position"), py::arg("count"), py::arg("seed"));
}

}  // namespace shardwise::bindings
