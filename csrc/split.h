// Decides whether an attribute is traced or static.
//
// This repeats `sapwood._rules.split` function for function, but without the reasons, so that an
// ordinary flatten runs no Python code. A test holds the two together.
#pragma once

#include "layout.h"
#include "types.h"

namespace sapwood {

inline bool decide_by_holds(Role role, unsigned holds) {
  return (holds & kTraced) || role == Role::kDynamic ||
         (role == Role::kByValueOrInt && (holds & ~kSuspect) == kInt);
}

inline bool pin_holds(nb::handle pins, nb::handle name, nb::handle value) {
  nb::object pinned = find_in_dict(pins, name);
  return pinned && (pinned.is(value) || callbacks.call("pin_holds", pins, name, value).is(Py_True));
}

NB_NOINLINE inline unsigned meet_value(nb::handle admit_value, PyObject* value, const Site& site) {
  return nb::cast<unsigned>(admit_value(site.owner, site.name, nb::handle(value)));
}

// True means traced. `traced_names` and `pins` are null if the instance has none.
NB_INLINE bool decide(Role role, PyObject* value, nb::handle admit_value, const Site& site,
                      PyObject* traced_names, nb::handle pins) {
  if (role == Role::kTracedField && is_array_subclass(value)) meet_value(admit_value, value, site);
  if (!looks_at_value(role)) return role == Role::kTracedField;
  if (traced_names && checked(PySequence_Contains(traced_names, site.name.ptr()))) return true;
  if (pins && is_split_by_value(role) && pin_holds(pins, site.name, value)) return false;
  unsigned holds = scan(value, site);
  if (NB_UNLIKELY(holds & (kUnregistered | kSuspect))) holds = meet_value(admit_value, value, site);
  return decide_by_holds(role, holds);
}

// Whether the next flatten would make this child static, or register a placeholder in it.
NB_INLINE bool needs_traced_name(const Layout& layout, const Layout::Attribute& attribute,
                                 PyObject* child) {
  if (!looks_at_value(attribute.role) || is_plainly_traced(child)) return false;
  unsigned holds = scan(child, {layout.cls, attribute.name, Py_None});
  return (holds & kUnregistered) || !decide_by_holds(attribute.role, holds);
}

// Whether the next flatten would trace this static value, unless it is pinned.
inline bool needs_pin(Role role, PyObject* value, const Site& site) {
  return is_split_by_value(role) && decide_by_holds(role, scan(value, site));
}

}  // namespace sapwood
