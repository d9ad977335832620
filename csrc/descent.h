// Notices when JAX's flatten goes round in a cycle, or too deep.
#pragma once

#include "refs.h"

namespace sapwood {

// Call at the start of each flatten that JAX asks for. Throws if it must not go on.
void watch_descent(PyObject* obj);

}  // namespace sapwood
