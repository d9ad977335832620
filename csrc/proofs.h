// Remembers which values have been proven against a replay of their class's constructor.
//
// A proof is kept as a digest of the values, so it needs no room on the instance and keeps nothing
// alive. `sapwood._backend.interface.Backend.note_proof` says what counts as a change.
#pragma once

#include <vector>

#include "callbacks.h"

namespace sapwood {

// Whether the values at these positions were noted under this watch. It runs no Python code, and so
// gives false for some values that `is_proven` would accept.
bool is_plainly_proven(PyObject* watch, PyObject* const* array,
                       const std::vector<uint32_t>& positions);

// The caller owns the values.
bool is_proven(PyObject* watch, const Borrowed& values);

nb::object note_proof(nb::handle watch, nb::tuple values);
void forget_proof(uint64_t digest);

}  // namespace sapwood
