#include "bindings.h"
#include "shardwise/kernels/random.h"
#include "shardwise/plan/packing.h"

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

}  // namespace

void bind_data(py::module_& module) {
  using packing::Packer;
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
