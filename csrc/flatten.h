// Splits an instance into its children and its aux data.
//
// There are two ways. `try_flatten_fast` borrows everything and runs no Python code, and suits most
// instances. `flatten` suits all, and owns a reference to everything that it touches, because a
// user's `__hash__` or `__eq__` may edit the instance meanwhile.
#pragma once

#include "statics.h"

namespace sapwood {

class NodeClass;

// One level of an instance.
struct Flattened {
  Refs<> stored;      // These keep `children` alive.
  Borrowed children;  // They are in leaf order.
  AuxRef aux;
};

// One level of an ordinary instance. The children are borrowed: own them before any code runs.
struct FastFlattened {
  static constexpr size_t kMost = StaticValues::kMost;
  PyObject* children[kMost];
  size_t child_count;
  AuxRef aux;
  nb::object evicted;      // It fell out of a cache. Release it only once the children are owned.
  bool is_spoilt = false;  // Python code may have run, so nothing that was borrowed can be read.
  uint64_t missed =
      0;  // After a failure, this is the digest of any static values that were sought.
};

// This succeeds if the attribute set is known, and the static values are atoms or other settled
// values that have been seen together before. If it returns false, call `flatten`.
bool try_flatten_fast(const NodeClass& node_class, PyObject* obj, FastFlattened& out);

// `node_class` is that of `obj`'s exact type. `missed` is what `try_flatten_fast` left.
void flatten(NodeClass& node_class, PyObject* obj, uint64_t missed, Flattened& out);

}  // namespace sapwood
