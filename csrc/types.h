// What is known about a value from its type, and the split of values that follows from it.
#pragma once

#include "policy.h"

namespace sapwood {

class Reader;

struct TypeInfo {
  Kind kind;
  Reader* reader;  // for the classes that sapwood registered
};

// Asks the policy once per type. An entry dies with its type, so a reused address is safe.
TypeInfo type_info(PyObject* value);

// Null unless `set_reader` was called for the type. Runs no Python code.
Reader* find_reader(PyTypeObject* type);
void set_reader(PyTypeObject* type, Reader* reader);

// CPython walks the MRO for a `__dict__` when it makes a class, and caches the answer in it.
inline bool has_instance_dict(PyTypeObject* type) { return type->tp_dictoffset != 0; }

// The `Found` bits of a value and its containers. With `register_new`, new classes become nodes.
unsigned scan(PyObject* value, bool register_new, const Site& site);

// Whether the value is a float, an array, a node, or a tuple of those, as far as is known without
// running Python code. False says nothing.
bool is_plainly_traced(PyObject* value);

}  // namespace sapwood
