// Rebuilds an instance, without running its code.
#pragma once

#include "statics.h"

namespace sapwood {

// `children` has `aux.child_count` items, which the caller keeps alive.
nb::object unflatten(const Aux& aux, PyObject* const* children);

}  // namespace sapwood
