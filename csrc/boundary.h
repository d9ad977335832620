// Turns C++ exceptions into Python's, for functions that Python calls through the bare C API.
//
// nanobind does this for the functions that it binds, but the hottest ones go around it.
#pragma once

#include "refs.h"

namespace sapwood {

template <typename Body>
NB_INLINE PyObject* at_boundary(Body body) noexcept {
  try {
    return body().release().ptr();
  } catch (nb::python_error& error) {
    error.restore();
  } catch (std::bad_alloc&) {
    PyErr_NoMemory();
  } catch (std::exception& error) {
    PyErr_SetString(PyExc_SystemError, error.what());
  }
  return nullptr;
}

}  // namespace sapwood
