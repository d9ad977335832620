// Splits an instance into its children and its aux data.
#pragma once

#include "statics.h"

namespace sapwood {

class Reader;

// One level of an instance.
struct Flattened {
  Refs<> stored;      // keeps `children` alive
  Borrowed children;  // in leaf order
  AuxRef aux;
};

// One level of an ordinary instance. The children are borrowed: own them before any code runs.
struct Peeked {
  static constexpr size_t kMost = Atoms::kMost;
  PyObject* children[kMost];
  size_t child_count;
  AuxRef aux;
  nb::object evicted;  // from a cache; released only once the children are owned
};

// The short path, for an instance with a known attribute set whose statics are interned atoms.
// Runs no Python code. If it returns false, `flatten` has the answer.
bool peek(const Reader& reader, PyObject* obj, Peeked& out);

// `reader` is the one of `obj`'s exact type.
void flatten(Reader& reader, PyObject* obj, Flattened& out);

}  // namespace sapwood
