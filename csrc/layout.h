// A layout lists the attributes that an instance keeps, in leaf order, each with its role.
//
// Python makes one for each class and attribute set, in `sapwood._declare.registry`. This is the
// same table in a form that the core can read quickly. It reads CPython's descriptors to locate
// slots.
#pragma once

#include <vector>

#include "callbacks.h"

#if PY_VERSION_HEX < 0x030C0000
#include <structmember.h>
#endif

namespace sapwood {

// Where a slot lies in instances of `cls`. We write there directly, so check the descriptor.
inline Py_ssize_t slot_offset(nb::handle descriptor, PyTypeObject* cls) {
  constexpr int kObjectSlot = 16;  // This is T_OBJECT_EX, which Python 3.12 renamed.
  if (Py_IS_TYPE(descriptor.ptr(), &PyMemberDescr_Type) &&
      PyType_IsSubtype(cls, PyDescr_TYPE(descriptor.ptr()))) {
    PyMemberDef* member = reinterpret_cast<PyMemberDescrObject*>(descriptor.ptr())->d_member;
    if (member->type == kObjectSlot) return member->offset;
  }
  throw nb::type_error("sapwood: internal error: not a slot of this class");
}

NB_INLINE PyObject*& slot_at(PyObject* obj, Py_ssize_t offset) {
  return *reinterpret_cast<PyObject**>(reinterpret_cast<char*>(obj) + offset);
}

// It refers only to names and to things as permanent as its class, so it takes no part in cycles.
struct Layout {
  struct Attribute {
    PyObject* name;  // It is borrowed from `names`.
    PyObject* key;   // It is borrowed from `keys`.
    Role role;
    Py_ssize_t offset;  // This is where its slot lies, or 0 if it lives in the `__dict__`.
  };

  Layout(nb::type_object cls_in, nb::tuple names_in, nb::tuple roles_in, nb::tuple keys_in,
         nb::tuple slots, nb::object after_rebuild_in, nb::object reduce_aux_in)
      : cls(cls_in), names(names_in), roles(roles_in), keys(keys_in), reduce_aux(reduce_aux_in) {
    if (!after_rebuild_in.is_none()) after_rebuild = after_rebuild_in;
    for (size_t index = 0; index < names.size(); ++index) {
      nb::object slot = slots[index];
      Attribute attribute{nb::object(names[index]).ptr(), nb::object(keys[index]).ptr(),
                          static_cast<Role>(nb::cast<int>(roles[index].attr("value"))),
                          slot.is_none() ? 0 : slot_offset(slot, type())};
      looks_at_values |= looks_at_value(attribute.role);
      uses_dict |= attribute.offset == 0;
      attributes.push_back(attribute);
    }
  }

  PyTypeObject* type() const { return reinterpret_cast<PyTypeObject*>(cls.ptr()); }

  nb::object cls;
  nb::tuple names, roles, keys;
  nb::object reduce_aux;     // It pickles an Aux of this layout.
  nb::object after_rebuild;  // Unless it is null, it is called with each rebuilt instance.
  nb::object on_tracers;     // This is likewise, but only for an instance that is given a tracer.
  std::vector<Attribute> attributes;
  bool looks_at_values = false;
  bool uses_dict = false;
  nb::set seen_splits;  // It has an int for each split of which Python has seen enough.
  // This is where SharedValues keeps those that are not slots. The first rebuild fills it in.
  mutable std::vector<uint32_t> shared_indices;
};

}  // namespace sapwood
