#include <algorithm>

#include <ATen/ops/empty.h>

#include "arguments.h"
#include "bindings.h"
#include "shardwise/kernels/random.h"
#include "shardwise/plan/batching.h"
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

  module.def(
      "microbatches_for_rank", [](const at::Tensor& batch, Batching batching, std::size_t length,
                                  const py::int_& size, std::size_t rank, std::size_t ranks) {
        std::vector<at::Tensor> microbatches;
        std::ranges::transform(
            microbatches_for_rank(rows_in(batch), batching, length, saturated(size), rank, ranks),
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
  using packing::Sampler;
  using Limit = std::optional<std::int64_t>;
  py::class_<Sampler>(module, "Sampler")
      .def(py::init<std::int64_t, std::int64_t, std::uint64_t, Limit, Limit>())
      .def(
          "next_batch",
          [](const Sampler& self, std::int64_t taken) {
            std::vector<std::uint64_t> rows(self.next_size(taken));
            for (std::uint64_t& row : rows)
              row = kernels::shuffled(taken++, self.epoch_rows, self.seed);
            return rows;
          },
          "The indices of the rows that follow the first `taken`.")
      .def("last_step", &Sampler::last_step);
}

}  // namespace

void bind_data(py::module_& module) {
  using packing::Packer;
  bind_batching(module);
  bind_sampler(module);
  module.def(
      "learning_rate",
      [](const py::object& settings, std::int64_t step, std::int64_t steps) {
        const RateSchedule schedule{settings.attr("lr").cast<double>(),
                                    settings.attr("warmup").cast<std::int64_t>(),
                                    settings.attr("schedule").cast<std::string>() == "cosine"};
        return schedule.at(step, steps);
      },
      "Takes a recipe's `optimizer` section.");
  module.attr("LABELLED") = packing::kLabelled;
  module.attr("DOCUMENT_START") = packing::kDocumentStart;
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
