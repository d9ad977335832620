// Notices a dict that JAX would sort into another order, within a child's containers.
//
// This only says when to ask Python: `sapwood._rules.dict_order` has the rule. It borrows
// everything, and runs no Python code.
#pragma once

#include "refs.h"

namespace sapwood {

NB_INLINE bool may_be_container(PyObject* value) {
  return Py_TYPE(value)->tp_flags &
         (Py_TPFLAGS_TUPLE_SUBCLASS | Py_TPFLAGS_LIST_SUBCLASS | Py_TPFLAGS_DICT_SUBCLASS);
}

inline bool is_plainly_before(PyObject* first, PyObject* second) {
  if (PyUnicode_CheckExact(first) && PyUnicode_CheckExact(second)) {
    return PyUnicode_Compare(first, second) < 0;
  }
  return PyLong_CheckExact(first) && PyLong_CheckExact(second) &&
         PyObject_RichCompareBool(first, second, Py_LT) == 1;
}

// The limits end a walk through containers that are cyclic, or shared many times over.
NB_NOINLINE inline bool may_hold_unsorted_dict(PyObject* container, int depth, size_t& steps) {
  std::conditional_t<kHasGil, Borrowed, Refs<>> keys, items;
  PyDict_Check(container) ? read_dict(container, keys, items) : read_sequence(container, items);
  if (depth > 16 || (depth > 0 && (steps += items.size()) > 1 << 20)) return true;
  for (size_t index = 1; index < keys.size(); ++index) {
    if (!is_plainly_before(keys[index - 1], keys[index])) return true;
  }
  return std::any_of(items.begin(), items.end(), [&](PyObject* item) {
    return may_be_container(item) && may_hold_unsorted_dict(item, depth + 1, steps);
  });
}

NB_INLINE bool may_hold_unsorted_dict(PyObject* value) {
  size_t steps = 0;
  return NB_UNLIKELY(may_be_container(value)) && may_hold_unsorted_dict(value, 0, steps);
}

}  // namespace sapwood
