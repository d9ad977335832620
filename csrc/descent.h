// Notices when JAX's flatten goes round in a cycle, or too deep.
//
// JAX's walk would not survive either. The core only raises the suspicion, cheaply, and
// `sapwood._rules.cycles` then confirms it and names the path.
#pragma once

#include "refs.h"

namespace sapwood {

// Call at the start of each flatten that JAX asks for. Throws if it must not go on.
void watch_descent(PyObject* obj);

}  // namespace sapwood
