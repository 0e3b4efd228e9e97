#pragma once

// Converts the arguments of the bindings that users call directly, with errors in Python's terms.

#include <cstdint>
#include <limits>
#include <string>
#include <utility>

#include "bindings.h"
#include "shardwise/comm/group.h"

namespace shardwise::bindings {

// Python's str.format.
template <class... Values>
std::string formatted(const char* format, Values&&... values) {
  return py::str(format).format(std::forward<Values>(values)...);
}

// Raises a TypeError, where py::cast would raise a RuntimeError.
template <class Value>
Value converted(const py::handle& value, const char* expected) {
  try {
    return value.cast<Value>();
  } catch (const py::cast_error&) {
    throw py::type_error(formatted("expected {}, got {!r}", expected, value));
  }
}

// A recipe's counts have no upper limit. One beyond 64 bits becomes the largest that fits.
inline std::int64_t saturated(const py::int_& count) {
  const py::int_ most(std::numeric_limits<std::int64_t>::max());
  return (count < most ? count : most).cast<std::int64_t>();
}

// Meshes and the world group are Python's, so the package says which group `group` stands for.
inline comm::Group group_from(const py::handle& group) {
  const auto groups = py::module_::import("shardwise._distributed.groups");
  return groups.attr("native_group")(group).cast<comm::Group>();
}

// Makes a class show and pickle under the public module that exports it.
template <class Class>
Class exported_by(const char* module, Class type) {
  type.attr("__module__") = module;
  return type;
}

}  // namespace shardwise::bindings
