// The way back to `sapwood._backend.policy`, which decides rare cases and words every error.
#pragma once

#include "refs.h"

namespace sapwood {

// These mirror `sapwood._backend.interface`.
enum class Rule : uint8_t { kField, kHashable, kStatic, kDynamic, kByValue, kByValueOrInt };
enum class Kind : uint8_t { kAsk, kArray, kNumber, kNode, kIdentity, kValue };
enum Found : unsigned { kTraced = 1, kUnseen = 2, kInt = 4, kOther = 8 };

inline bool looks_at_value(Rule rule) { return rule >= Rule::kDynamic; }

inline bool is_child(Rule rule, unsigned found) {
  return (found & kTraced) || rule == Rule::kDynamic ||
         (rule == Rule::kByValueOrInt && found == kInt);
}

// Set once at import. Never released: JAX may call us until the process ends.
struct Policy {
  nb::handle module;
  nb::handle child;  // marks a child among an Aux's values
  nb::handle record_name;
  nb::handle pins_by_id;
  nb::handle harmless_callables;
  nb::handle config;  // jax.config
  nb::handle empty;   // numpy.empty
  nb::handle flatten_one_level;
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

inline Policy policy;

// Containers nest past `max_depth`.
struct TooDeep {};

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
    if (!error.matches(policy.module.attr("TooDeep"))) throw;
  }
  policy.raise("nesting_error", site.cls, site.name, value, site.owner);
}

}  // namespace sapwood
