#include "shardwise/pipeline/packet.h"

#include <algorithm>
#include <utility>

#include "shardwise/dtensor/dtensor.h"
#include "shardwise/dtensor/impl.h"

namespace shardwise::pipeline {
namespace {

enum class Form : std::uint8_t { kNone, kOnCpu, kOnDevice, kSpread };

class Writer {
 public:
  template <class... Values>
  void put(Values... values) {
    (words.push_back(static_cast<std::int64_t>(values)), ...);
  }

  template <class List>
  void put_list(const List& list) {
    put(list.size());
    for (const auto value : list) put(value);
  }

  void put_layout(const Layout& layout) {
    put(layout.splits().size());
    for (const auto& [dim, split] : layout.splits()) {
      put(dim, split.axes().size(), split.blocks().size());
      for (const Split::Axis& axis : split.axes()) put(axis.mesh_dim, axis.size, axis.split_factor);
      for (const Split::Block& block : split.blocks()) put(block.stop, block.owner);
    }
    put(layout.partials().size());
    for (const auto& [mesh_dim, reduction] : layout.partials()) put(mesh_dim, reduction);
  }

  std::vector<std::int64_t> words;
};

class Reader {
 public:
  explicit Reader(std::span<const std::int64_t> words) : words_(words) {}

  bool has_more() const { return !words_.empty(); }

  template <class Value = std::int64_t>
  Value take() {
    return static_cast<Value>(std::exchange(words_, words_.subspan(1)).front());
  }

  template <class Value = std::int64_t>
  std::vector<Value> take_list() {
    std::vector<Value> list(take());
    for (Value& value : list) value = take<Value>();
    return list;
  }

  Layout take_layout() {
    Layout::Splits splits;
    for (auto count = take(); count > 0; --count) {
      const std::int64_t dim = take();
      std::vector<Split::Axis> axes(take());
      std::vector<Split::Block> blocks(take());
      for (Split::Axis& axis : axes) axis = {take<int>(), take(), take()};
      for (Split::Block& block : blocks) block = {take(), take()};
      splits.emplace(dim, Split(std::move(axes), blocks));
    }
    Layout::Partials partials;
    for (auto count = take(); count > 0; --count) partials.insert({take<int>(), take<Reduction>()});
    return {std::move(splits), std::move(partials)};
  }

 private:
  std::span<const std::int64_t> words_;
};

std::vector<int> dims_across(const DeviceMesh& mesh, const DeviceMesh& pipeline_mesh) {
  const auto dims = mesh.dims_in(pipeline_mesh.root());
  TORCH_CHECK_VALUE(dims && !pipeline_mesh.dims_in(mesh), "a stage on ", to_string(pipeline_mesh),
                    " passes on a DTensor on ", to_string(mesh),
                    "; take the two from different dimensions of one mesh");
  return *dims;
}

void add_payload(Tensors& payloads, const at::Tensor& local) {
  if (local.numel() == 0) return;
  const at::Tensor dense = local.resolve_conj().resolve_neg().contiguous();
  payloads.push_back(dense.as_strided({dense.numel()}, {1}).view(at::kByte));
}

}  // namespace

Packet pack(const Tensors& tensors, const DeviceMesh& pipeline_mesh) {
  Writer writer;
  Tensors payloads;
  for (const at::Tensor& tensor : tensors) {
    if (!tensor.defined()) {
      writer.put(Form::kNone);
      continue;
    }
    const at::Tensor local = to_local(tensor.detach());
    TORCH_CHECK_TYPE(local.layout() == at::kStrided && !local.is_nested() && !local.is_meta() &&
                         !local.unsafeGetTensorImpl()->is_python_dispatch(),
                     "stages pass dense tensors and shardwise's DTensors, but one is sparse, "
                     "nested, on the meta device or of another subclass");
    const Form plain = local.is_cpu() ? Form::kOnCpu : Form::kOnDevice;
    writer.put(is_dtensor(tensor) ? Form::kSpread : plain, tensor.scalar_type(),
               tensor.requires_grad());
    writer.put_list(tensor.sizes());
    if (is_dtensor(tensor)) {
      writer.put_list(dims_across(device_mesh_of(tensor), pipeline_mesh));
      writer.put_layout(dtensor::contents_of(tensor).layout);
    }
    add_payload(payloads, local);
  }
  return {std::move(writer.words), std::move(payloads)};
}

ReceiveBuffers make_receive_buffers(std::span<const std::int64_t> description,
                                    const DeviceMesh& pipeline_mesh) {
  ReceiveBuffers buffers;
  for (Reader reader(description); reader.has_more();) {
    at::Tensor& tensor = buffers.tensors.emplace_back();
    const auto form = reader.take<Form>();
    if (form == Form::kNone) continue;
    const auto options = at::TensorOptions(reader.take<at::ScalarType>())
                             .device(form == Form::kOnCpu ? at::kCPU : pipeline_mesh.device());
    const bool requires_grad = reader.take<bool>();
    const Shape shape = reader.take_list();
    if (form == Form::kSpread) {
      const DeviceMesh mesh = pipeline_mesh.root().slice(reader.take_list<int>());
      const Layout layout = reader.take_layout();
      const at::Tensor local = at::empty(layout.local_shape(shape, mesh.coordinate()), options);
      add_payload(buffers.payloads, local);
      tensor = from_local(local, mesh, layout, shape);
    } else {
      tensor = at::empty(shape, options);
      add_payload(buffers.payloads, tensor);
    }
    tensor = tensor.variable_data().set_requires_grad(requires_grad);
  }
  return buffers;
}

}  // namespace shardwise::pipeline
