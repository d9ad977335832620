// The way back to Python, for rare values and for the wording of every error.
//
// `sapwood._backend.callbacks` is the other end: each name that is read or called here is in it.
#pragma once

#include "refs.h"
#include "rules.h"

namespace sapwood {

// This is set once, at import. It is never released, since JAX may call us until the process ends.
struct Callbacks {
  nb::handle module;
  nb::handle child;  // It marks a child among an Aux's values.
  nb::handle traced_names_key;
  nb::handle keys_by_id;
  nb::handle harmless_callables, global_functions;
  nb::handle x64, debugging;  // These are a flag of JAX's, and a tuple of them.
  nb::handle partial;
  nb::handle empty;  // This is `numpy.empty`.
  nb::handle flatten_one_level;
  PyTypeObject* ndarray = nullptr;
  PyTypeObject* tracer = nullptr;
  Py_ssize_t ndarray_weak_offset = 0;
  int max_depth = 0;

  template <typename... Args>
  nb::object call(const char* name, Args&&... args) const {
    return module.attr(name)(std::forward<Args>(args)...);
  }

  // Raises the exception that the named function returns.
  template <typename... Args>
  [[noreturn]] NB_NOINLINE void raise(const char* name, Args&&... args) const {
    nb::object error = call(name, std::forward<Args>(args)...);
    PyErr_SetObject(error.type().ptr(), error.ptr());
    nb::raise_python_error();
  }
};

inline Callbacks callbacks;

// This is thrown when containers nest past `max_depth`.
struct TooDeep {};

// This is thrown when Python has changed an instance or its class's rules, during its flatten.
struct ReadAgain {};

// A walk that has taken this many steps has Python make sure that shared parts are not to blame.
constexpr size_t kLongWalk = 1 << 21;

// One attribute of one instance, for the sake of messages.
struct Site {
  nb::handle cls, name, owner;
};

// Runs a walk over an attribute's value, and names the attribute if the value has no bottom.
template <typename Walk>
NB_INLINE auto naming_depth_errors(const Site& site, nb::handle value, Walk walk) {
  try {
    return walk();
  } catch (TooDeep&) {
  } catch (nb::python_error& error) {
    if (!error.matches(callbacks.module.attr("TooDeep"))) throw;
  }
  callbacks.raise("nesting_error", site.cls, site.name, value, site.owner);
}

}  // namespace sapwood
