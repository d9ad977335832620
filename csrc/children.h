// What flatten hands to JAX: a pair of a sequence of children and the aux data.
//
// With real tuples, JAX's protocol costs four allocations a node: it asks for an iterator twice.
// These objects behave as tuples do, but go back to a pool instead of dying.
#pragma once

#include "refs.h"

namespace sapwood {

// The items may be borrowed, since this owns them before any Python code can run.
nb::object make_children(PyObject* const* items, size_t count);
PyObject* const* items_of(nb::handle children);
nb::object make_pair(nb::object first, nb::object second);

void init_children(nb::module_& module);

}  // namespace sapwood
