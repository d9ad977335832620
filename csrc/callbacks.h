// The three functions that JAX calls for each node. They use the bare C API: they are all overhead.
#pragma once

#include "refs.h"

namespace sapwood {

void add_callbacks(nb::module_& module);

}  // namespace sapwood
