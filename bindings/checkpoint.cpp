#include <algorithm>
#include <exception>
#include <tuple>

#include "bindings.h"
#include "shardwise/checkpoint/reader.h"
#include "shardwise/dtensor/impl.h"
#include "shardwise/dtensor/random.h"
#include "shardwise/kernels/crc32c.h"
#include "shardwise/plan/pieces.h"
#include "shardwise/plan/save_plan.h"
#include "shardwise/shm/bytes.h"

namespace shardwise::bindings {
namespace {

// A region as Python has it: for each dimension, pairs of start and stop.
using Ranges = std::vector<std::vector<std::pair<std::int64_t, std::int64_t>>>;

Region region_of(const Ranges& ranges) {
  std::vector<std::vector<Interval>> intervals(ranges.size());
  for (std::size_t dim = 0; dim < ranges.size(); ++dim) {
    for (const auto& [start, stop] : ranges[dim]) intervals[dim].push_back({start, stop});
  }
  return Region(std::move(intervals));
}

Ranges ranges_of(const Region& region) {
  Ranges ranges(region.intervals.size());
  for (std::size_t dim = 0; dim < ranges.size(); ++dim) {
    for (const auto& [start, stop] : region.intervals[dim]) ranges[dim].emplace_back(start, stop);
  }
  return ranges;
}

// A tensor's name may come from a user's key, which need not be valid Unicode.
std::string tensor_name_from(const py::handle& name) {
  return name.attr("encode")("utf-8", "backslashreplace").cast<std::string>();
}

void set_checkpoint_error(const char* type, const std::exception& error) {
  // The message has a path, which may be any bytes.
  const py::object message = py::module_::import("os").attr("fsdecode")(py::bytes(error.what()));
  PyErr_SetObject(py::module_::import("shardwise.errors").attr(type).ptr(), message.ptr());
}

void translate_checkpoint_error(std::exception_ptr thrown) {
  try {
    std::rethrow_exception(std::move(thrown));
  } catch (const checkpoint::DamageError& error) {
    set_checkpoint_error("DamageError", error);
  } catch (const checkpoint::ReadError& error) {
    set_checkpoint_error("CheckpointError", error);
  } catch (const pieces::ReplicaError& error) {
    set_checkpoint_error("CheckpointError", error);
  }
}

// The dicts here are parts of a manifest that has been checked.
checkpoint::Reader reader_for(const py::bytes& folder, const py::dict& files) {
  std::map<std::string, checkpoint::FileEntry> entries;
  for (const auto& [name, file] : files) {
    entries[name.cast<std::string>()] = {file["bytes"].cast<std::int64_t>(),
                                         file["header_bytes"].cast<std::int64_t>(),
                                         file["header_crc32c"].cast<std::int64_t>()};
  }
  return checkpoint::Reader({std::string(folder), std::move(entries)});
}

checkpoint::StoredTensor stored_from(const py::str& name, at::ScalarType dtype,
                                     const py::dict& entry) {
  checkpoint::StoredTensor stored{tensor_name_from(name), dtype, {}};
  for (const py::handle piece : entry["pieces"]) {
    stored.pieces.push_back(
        {region_of(piece["region"].cast<Ranges>()),
         {piece["file"].cast<std::string>(), piece["offset"].cast<std::int64_t>(),
          piece["block_bytes"].cast<std::int64_t>(),
          piece["crc32c"].cast<std::vector<std::int64_t>>()}});
  }
  return stored;
}

void bind_reader(py::module_& module) {
  using checkpoint::Reader;
  py::class_<Reader>(module, "CheckpointReader")
      .def(py::init(&reader_for))
      .def("whole",
           [](Reader& self, const py::str& name, at::ScalarType dtype, const py::dict& entry) {
             const auto stored = stored_from(name, dtype, entry);
             const auto shape = entry["shape"].cast<Shape>();
             const py::gil_scoped_release without_gil;
             return self.whole(shape, stored);
           })
      .def("fill", [](Reader& self, const at::Tensor& local, const Ranges& region,
                      const py::str& name, at::ScalarType dtype, const py::dict& entry) {
        const auto stored = stored_from(name, dtype, entry);
        const py::gil_scoped_release without_gil;
        self.fill(local, region_of(region), stored);
      });
}

void bind_save_plan(py::module_& module) {
  using Fields =
      std::tuple<std::string, Shape, std::int64_t, Ranges, bool, std::optional<std::uint32_t>>;
  module.def(
      "names_to_write",
      [](const std::vector<py::dict>& described, int rank) {
        std::vector<pieces::LocalTensors> by_rank;
        for (const py::dict& tensors : described) {
          pieces::LocalTensors& held = by_rank.emplace_back();
          for (const auto& [name, fields] : tensors) {
            const auto [dtype, shape, bytes, ranges, is_shared, checksum] = fields.cast<Fields>();
            held.push_back({tensor_name_from(name), dtype, bytes, shape, region_of(ranges),
                            is_shared, checksum});
          }
        }
        std::vector<std::size_t> indices;
        {
          const py::gil_scoped_release without_gil;
          indices = pieces::tensors_to_write(by_rank, rank);
        }
        const py::list own(described.at(rank));
        py::list names;
        for (const std::size_t index : indices) names.append(own[index]);
        return names;
      },
      "Takes each rank's tensors by name, as tuples of dtype, shape, bytes of an element, region, "
      "whether it is shared, and checksum.");
}

}  // namespace

void bind_checkpoint(py::module_& module) {
  py::register_local_exception_translator(translate_checkpoint_error);
  bind_reader(module);
  bind_save_plan(module);

  module.def(
      "region_of",
      [](const at::Tensor& tensor, int rank) {
        const dtensor::Contents& contents = dtensor::contents_of(tensor);
        const auto& ranks = contents.mesh.ranks();
        const auto index = std::ranges::find(ranks, rank) - ranks.begin();
        return ranges_of(
            {contents.layout, tensor.sizes().vec(), coordinate_at(index, contents.mesh.shape())});
      },
      "For each dimension, the ranges of indices that a rank of the mesh holds.");
  module.def("fill_random_rows", [](const at::Tensor& matrix, const at::Tensor& firsts,
                                    std::uint64_t key, bool is_normal, double a, double b) {
    using enum kernels::Distribution::Kind;
    const int digits = std::numeric_limits<float>::digits;
    dtensor::fill_random_rows(matrix, firsts, key, {is_normal ? kNormal : kUniform, a, b, digits});
  });

  module.def("is_grid", [](const Shape& shape, const std::vector<Ranges>& described) {
    std::vector<Region> regions;
    std::ranges::transform(described, std::back_inserter(regions), region_of);
    return pieces::is_grid(shape, regions);
  });

  module.def(
      "crc32c",
      [](const py::buffer& buffer, std::size_t block) {
        const py::buffer_info info = buffer.request();
        const shm::Input bytes(static_cast<const std::byte*>(info.ptr), info.size * info.itemsize);
        const py::gil_scoped_release without_gil;
        std::vector<std::uint32_t> sums;
        for (std::size_t start = 0; start < bytes.size(); start += block) {
          sums.push_back(kernels::crc32c(shm::piece(bytes, start, block)));
        }
        return sums;
      },
      "Of each block of a contiguous buffer.");
}

}  // namespace shardwise::bindings
