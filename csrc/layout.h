// The attributes that an instance keeps, in leaf order. Immutable; one per class and attribute set.
#pragma once

#include <vector>

#include "policy.h"

#if PY_VERSION_HEX < 0x030C0000
#include <structmember.h>
#endif

namespace sapwood {

// Where a slot lies in instances of `cls`. Checks the descriptor, since we write there directly.
inline Py_ssize_t slot_offset(nb::handle descriptor, PyTypeObject* cls) {
  constexpr int kObjectSlot = 16;  // T_OBJECT_EX, which Python 3.12 renamed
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

// Refers only to names and to things as permanent as its class, so it takes no part in cycles.
struct Layout {
  struct Attribute {
    PyObject* name;  // borrowed from `names`
    PyObject* key;   // borrowed from `keys`
    Rule rule;
    Py_ssize_t offset;  // of its slot; 0 if it lives in `__dict__`
  };

  Layout(nb::type_object cls_in, nb::tuple names_in, nb::tuple rules_in, nb::tuple keys_in,
         nb::tuple slots, nb::object after_in)
      : cls(cls_in), names(names_in), rules(rules_in), keys(keys_in) {
    if (!after_in.is_none()) after = after_in;
    for (size_t index = 0; index < names.size(); ++index) {
      nb::object slot = slots[index];
      Attribute attribute{nb::object(names[index]).ptr(), nb::object(keys[index]).ptr(),
                          static_cast<Rule>(nb::cast<int>(rules[index])),
                          slot.is_none() ? 0 : slot_offset(slot, type())};
      by_value |= looks_at_value(attribute.rule);
      uses_dict |= attribute.offset == 0;
      attributes.push_back(attribute);
    }
  }

  PyTypeObject* type() const { return reinterpret_cast<PyTypeObject*>(cls.ptr()); }

  nb::object cls;
  nb::tuple names, rules, keys;
  nb::object after;  // null, or called with each rebuilt instance
  std::vector<Attribute> attributes;
  bool by_value = false;
  bool uses_dict = false;
  // Where SharedValues keeps those that are not slots. Empty until a rebuild has shown it.
  mutable std::vector<uint32_t> shared_indices;
};

}  // namespace sapwood
