// Rebuilds an instance from its aux data and its children, without running any of its code.
//
// It allocates the object and writes each attribute where CPython keeps it. Only a layout's
// `after_rebuild` hook, which a class must ask for, goes back to the user's code.
#pragma once

#include "statics.h"

namespace sapwood {

// `children` has `aux.child_count` items, which the caller keeps alive.
nb::object unflatten(const Aux& aux, PyObject* const* children);

}  // namespace sapwood
