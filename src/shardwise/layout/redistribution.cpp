#include "shardwise/layout/redistribution.h"

#include <sstream>

namespace shardwise::redistribution {
namespace {

template <class Map>
bool has(const Map& map, const typename Map::value_type& entry) {
  const auto found = map.find(entry.first);
  return found != map.end() && found->second == entry.second;
}

void print(std::ostream& out, const Reduce& step) {
  out << "reduce(" << name_of(step.reduction) << ", mesh " << step.mesh_dim << ")";
}
void print(std::ostream& out, const Gather& step) {
  out << "gather(dim " << step.dim << ", mesh " << step.split.axes().back().mesh_dim << ")";
}
void print(std::ostream& out, const Keep& step) { out << "keep(dim " << step.dim << ")"; }
void print(std::ostream& out, const Unreduce& step) {
  out << "unreduce(" << name_of(step.reduction) << ", mesh " << step.mesh_dim << ")";
}

}  // namespace

std::vector<Step> plan(const Layout& from, const Layout& to) {
  std::vector<Step> steps;
  for (const auto& partial : from.partials()) {
    if (!has(to.partials(), partial)) steps.emplace_back(Reduce{partial.first, partial.second});
  }
  for (const auto& entry : from.splits()) {
    if (has(to.splits(), entry)) continue;
    for (Split split = entry.second; !split.axes().empty(); split = split.coarsened()) {
      steps.emplace_back(Gather{entry.first, split});
    }
  }
  for (const auto& entry : to.splits()) {
    if (!has(from.splits(), entry)) steps.emplace_back(Keep{entry.first, entry.second});
  }
  for (const auto& partial : to.partials()) {
    if (!has(from.partials(), partial)) steps.emplace_back(Unreduce{partial.first, partial.second});
  }
  return steps;
}

std::string to_string(const std::vector<Step>& steps) {
  std::ostringstream text;
  for (const Step& step : steps) {
    if (&step != steps.data()) text << ' ';
    std::visit([&](const auto& one) { print(text, one); }, step);
  }
  return text.str();
}

}  // namespace shardwise::redistribution
