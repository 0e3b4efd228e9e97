#include <algorithm>
#include <numeric>
#include <utility>

#include <ATen/InferSize.h>
#include <ATen/WrapDimUtilsMulti.h>
#include <c10/util/accumulate.h>

#include "shardwise/dtensor/rules/rules.h"
#include "shardwise/dtensor/shadow_copy.h"
#include "shardwise/dtensor/views.h"

namespace shardwise::dtensor::rules {
namespace {

// `edit` gets input and output with the same distinct dimensions, and changes what differs.
RuleFunction view(const std::function<void(const Call&, Dims& input, Dims& output)>& edit) {
  return [edit](const Call& call) {
    const Dims dims = distinct_dims(call.self().dim());
    Rule rule{.inputs = {dims}, .outputs = {dims}, .rearranges = true};
    edit(call, rule.inputs[0], rule.outputs[0]);
    return rule;
  };
}

void transpose(const Call& call, Dims& /*input*/, Dims& output) {
  if (!output.empty()) std::swap(output[call.dim("dim0")], output[call.dim("dim1")]);
}

void permute(const Call& call, Dims& input, Dims& output) {
  std::ranges::transform(call.argument("dims").toIntVector(), output.begin(), [&](auto dim) {
    return input[at::maybe_wrap_dim(dim, std::ssize(input))];
  });
}

void cut(const Call& call, Dims& input, Dims& output) {
  input[call.dim()] = output[call.dim()] = Dim{};
}

void select(const Call& call, Dims& input, Dims& output) {
  input[call.dim()] = Dim{};
  output.erase(output.begin() + call.dim());
}

void unsqueeze(const Call& call, Dims& input, Dims& output) {
  const auto dim = at::maybe_wrap_dim(call.argument("dim").toInt(), std::ssize(input) + 1);
  output.insert(output.begin() + dim, Dim{});
}

// A shard may have size 1 where the tensor has not, so the local op must be told which to drop.
bool squeeze(Call& call) {
  const c10::IValue& named = call.argument("dim");
  const at::Tensor& self = call.self();
  if (call.operands().front().layout().splits().empty()) return false;
  auto is_named = at::dim_list_to_bitset(std::nullopt, self.dim());
  if (!named.isNone()) {
    is_named = at::dim_list_to_bitset(named.isInt() ? Shape{named.toInt()} : named.toIntVector(),
                                      self.dim());
  }
  at::Tensor result = self.alias();
  for (std::int64_t dim = self.dim() - 1; dim >= 0; --dim) {
    if (is_named[dim] && self.size(dim) == 1) result = result.select(dim, 0);
  }
  call.finish({std::move(result)});
  return true;
}

void expand(const Call& call, Dims& input, Dims& output) {
  const Shape size = call.argument("size").toIntVector();
  const std::size_t added = size.size() - input.size();
  for (std::size_t dim = 0; dim < input.size(); ++dim) {
    const std::int64_t wanted = size[added + dim];
    if (wanted != -1 && wanted != call.self().sizes()[dim]) input[dim] = output[dim] = Dim{};
  }
  output.insert(output.begin(), added, Dim{});
}

// Each dimension spans a range of the flat index, from the product of the sizes before it to that
// times its own size. Where the ranges of an old and a new one overlap, they have a factor in
// common.
std::optional<std::pair<Dim, Dim>> common_factor(Interval old_range, Interval new_range) {
  const std::int64_t start = std::max(old_range.start, new_range.start);
  if (start % old_range.start != 0 || start % new_range.start != 0 || old_range.stop % start != 0 ||
      new_range.stop % start != 0) {
    return std::nullopt;
  }
  const std::int64_t stop = std::gcd(old_range.stop, new_range.stop);
  return std::pair(Dim{0, old_range.stop / stop, start / old_range.start},
                   Dim{0, new_range.stop / stop, start / new_range.start});
}

// A dimension may have several factors, and the rule can name one: the largest that keeps its
// split.
void reshape(const Call& call, Dims& input, Dims& output) {
  const at::IntArrayRef from = call.self().sizes();
  const Shape to = at::infer_size(call.argument("size").toIntVector(), call.self().numel());
  input.assign(from.size(), Dim{});
  output.assign(to.size(), Dim{});
  if (call.self().numel() == 0) return;

  const auto range_of = [](at::IntArrayRef shape, std::size_t dim) {
    const std::int64_t before = c10::multiply_integers(shape.slice(0, dim));
    return Interval{before, before * shape[dim]};
  };
  const Layout layout = call.operands().front().layout();
  for (const auto& [dim, split] : layout.splits()) {
    std::pair<std::int64_t, bool> best{0, false};
    std::size_t partner = 0;
    Dim as_new;
    for (std::size_t candidate = 0; candidate < to.size(); ++candidate) {
      const auto common = common_factor(range_of(from, dim), range_of(to, candidate));
      if (!common || output[candidate].factor != Dim::kWhole) continue;
      const std::optional<Split> kept = common->first.factor_split(split);
      if (!kept || std::pair(kept->length(), to[candidate] == from[dim]) <= best) continue;
      best = {kept->length(), to[candidate] == from[dim]};
      partner = candidate;
      std::tie(input[dim], as_new) = *common;
    }
    if (best.first == 0) continue;
    input[dim].factor = as_new.factor = static_cast<int>(dim);
    output[partner] = as_new;
  }
}

void diagonal(const Call& call, Dims& input, Dims& output) {
  input[call.dim("dim1")] = input[call.dim("dim2")] = Dim{};
  output = input;
  std::erase_if(output, [](const Dim& dim) { return dim.factor == Dim::kWhole; });
  output.emplace_back();
}

void unfold(const Call& call, Dims& input, Dims& output) {
  if (!input.empty()) input[call.dim("dimension")] = output[call.dim("dimension")] = Dim{};
  output.emplace_back();
}

// A range of a split dimension stays where it is: each rank slices what it holds of it.
bool slice_in_place(Call& call) {
  const at::Tensor& self = call.self();
  const Contents& contents = contents_of(self);
  const std::int64_t dim = call.dim();
  const Split* split = contents.layout.split_of(dim);
  if (split == nullptr || call.argument("step").toInt() != 1) return false;

  const std::int64_t length = self.size(dim);
  const auto bound = [&](const char* name, std::int64_t otherwise) {
    const auto index = call.argument(name).toOptional<std::int64_t>().value_or(otherwise);
    return std::clamp<std::int64_t>(index < 0 ? index + length : index, 0, length);
  };
  const std::int64_t start = bound("start", 0);
  const Interval range{start, std::max(start, bound("end", length))};

  Contents sliced = contents;
  const std::int64_t owner = split->owner_at(contents.mesh.coordinate());
  sliced.local = contents.local.slice(dim, split->held_before(owner, range.start),
                                      split->held_before(owner, range.stop));
  sliced.layout = contents.layout.with(dim, split->sliced(range));

  Geometry geometry = Geometry::of(self);
  geometry.sizes[dim] = range.size();
  geometry.offset += range.start * self.stride(dim);
  note_view_of(self);
  call.finish({wrap_view(std::move(sliced), geometry, self)});
  return true;
}

bool split_in_place(Call& call) {
  const at::Tensor& self = call.self();
  if (self.dim() == 0 || contents_of(self).layout.split_of(call.dim()) == nullptr) return false;
  std::vector<at::Tensor> pieces;
  std::int64_t start = 0;
  for (const Geometry& piece : view_geometries(call)) {
    const std::int64_t size = piece.sizes[call.dim()];
    pieces.push_back(self.slice(call.dim(), start, start + size));
    start += size;
  }
  call.finish({pieces});
  return true;
}

// The addresses that as_strided speaks of exist only in a whole copy with the tensor's strides.
bool as_strided(Call& call) {
  const at::Tensor& self = call.self();
  Contents contents = contents_of(self);
  if (!contents.layout.is_replicated() || !has_strides(contents.local, self.strides())) {
    TORCH_CHECK(self.is_non_overlapping_and_dense() && self.storage_offset() == 0,
                "as_strided cannot address a slice of a sharded DTensor; call clone() first");
    contents.shadow = ShadowCopy::of(self, Layout(), memory_order(self));
    contents.local = contents.shadow->local;
    contents.layout = Layout();
  }
  const std::int64_t offset =
      call.argument("storage_offset").toOptional<std::int64_t>().value_or(self.storage_offset());
  contents.local = contents.local.as_strided(
      call.argument("size").toDimVector(), call.argument("stride").toDimVector(),
      contents.local.storage_offset() + offset - self.storage_offset());
  Geometry geometry = Geometry::of(self);
  geometry.sizes = c10::DimVector(contents.local.sizes());
  geometry.strides = c10::DimVector(contents.local.strides());
  geometry.offset = offset;
  note_view_of(self);
  call.finish({wrap_view(std::move(contents), geometry, self)});
  return true;
}

}  // namespace

void add_view_rules(Table& table) {
  table.add({"alias", "detach"}, view([](const Call&, Dims&, Dims&) {}));
  table.add({"t"}, view([](const Call&, Dims&, Dims& output) { std::ranges::reverse(output); }));
  table.add({"view_as_real"},
            view([](const Call&, Dims&, Dims& output) { output.emplace_back(); }));
  table.add({"_conj", "_neg_view"}, notated("...->...", {.linear = {{0}}}));
  table.add({"view_as_complex"}, notated("...*->...", {.rearranges = true}));
  table.add({"diagonal"}, view(diagonal));
  table.add({"unfold"}, view(unfold));
  table.add({"transpose.int"}, view(transpose));
  table.add({"permute"}, view(permute));
  table.add({"slice.Tensor", "split.Tensor", "split_with_sizes"}, view(cut));
  table.add({"select.int", "unbind.int"}, view(select));
  table.add({"unsqueeze"}, view(unsqueeze));
  table.add({"expand"}, view(expand));
  table.add({"view.", "_unsafe_view"}, view(reshape));
  table.decompose({"slice.Tensor"}, slice_in_place);
  table.decompose({"split.Tensor", "split_with_sizes"}, split_in_place);
  table.decompose({"squeeze"}, squeeze);
  table.decompose({"as_strided"}, as_strided);
}

}  // namespace shardwise::dtensor::rules
