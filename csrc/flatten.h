// Flatten and unflatten.
#pragma once

#include "statics.h"

namespace sapwood {

class Node;

// One level of an instance.
struct Flattened {
  Refs<> stored;      // everything that the instance held, which keeps `children` alive
  Borrowed children;  // in leaf order
  AuxRef aux;
};

// Starts, or starts afresh, to handle a class. `read` is called for what `readings` lacks.
void declare(nb::type_object cls, nb::tuple slots, nb::dict readings, nb::object read);

// One level of an ordinary instance. The children are borrowed: own them before any code runs.
struct Peeked {
  static constexpr size_t kMost = 24;
  PyObject* children[kMost];
  size_t child_count;
  AuxRef aux;
};

// The short path, for an instance with a known attribute set whose statics are interned atoms.
// Runs no Python code. If it returns false, `flatten` has the answer.
bool peek(Node& node, PyObject* obj, Peeked& out);

// `node` is the one of `obj`'s exact type.
void flatten(Node& node, PyObject* obj, Flattened& out);

// `children` has `aux.child_count` items, which the caller keeps alive.
nb::object unflatten(const Aux& aux, PyObject* const* children);

}  // namespace sapwood
