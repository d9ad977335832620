// The three functions that JAX calls for each node: flatten, flatten_with_keys and unflatten.
//
// They are the same for every class. They use the bare C API, because a binding's overhead would be
// a large share of their time.
#pragma once

#include "refs.h"

namespace sapwood {

void add_entry_points(nb::module_& module);

}  // namespace sapwood
