// Remembers what is known about each type, and scans values for what they hold.
//
// `sapwood._rules.contents` has the rules. The core knows floats, ints, strings and plain
// containers itself, and asks Python once for the category of any other type.
#pragma once

#include "callbacks.h"

namespace sapwood {

class NodeClass;

struct TypeInfo {
  TypeCategory category;
  NodeClass* node_class;  // It is null unless sapwood registered the type.
};

// Asks Python once per type. An entry dies with its type, so a reused address is safe.
TypeInfo type_info(PyObject* value);

// As `type_info`, but this runs no Python code, and takes a new type for an uncacheable one.
TypeCategory known_category(PyObject* value);

// Asks JAX, which may learn of a type at any time. Python code runs only if the answer is true.
bool is_node_by_now(PyObject* value);

// The result is null unless `set_node_class` was called for the type. This runs no Python code.
NodeClass* find_node_class(PyTypeObject* type);
void set_node_class(PyTypeObject* type, NodeClass* node_class);

// CPython walks the MRO for a `__dict__` when it makes a class, and caches the answer in it.
inline bool has_instance_dict(PyTypeObject* type) { return type->tp_dictoffset != 0; }

// Whether the value's class derives from NumPy's array, as one with a unit or a mask does. Such a
// class inherits the offset of the array's weak references, so one comparison rules out the rest.
NB_INLINE bool is_array_subclass(PyObject* value) {
  PyTypeObject* type = Py_TYPE(value);
  return NB_UNLIKELY(type->tp_weaklistoffset == callbacks.ndarray_weak_offset) &&
         type != callbacks.ndarray && PyType_IsSubtype(type, callbacks.ndarray);
}

// The `Holds` bits of a value and its containers.
unsigned scan(PyObject* value, const Site& site);

// Whether the value is a float, an array, a node, or a tuple of those, as far as is known without
// running Python code. False says nothing.
bool is_plainly_traced(PyObject* value);

}  // namespace sapwood
