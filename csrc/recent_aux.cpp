#include "recent_aux.h"

#include "tokens.h"

namespace sapwood {
namespace {

bool is_small(PyObject* value, int depth = 0) {
  if (!PyTuple_CheckExact(value)) return is_small_atom(value);
  PyObject** items = PySequence_Fast_ITEMS(value);
  Py_ssize_t size = PyTuple_GET_SIZE(value);
  return depth < 2 && size <= 16 &&
         std::all_of(
             items, items + size, [&](PyObject* item) { return is_small(item, depth + 1); });
}

// Whether a dict has these keys, followed by these values.
NB_INLINE bool holds_exactly(PyObject* dict, PyObject* const* expected, Py_ssize_t count) {
  Py_ssize_t size = PyDict_GET_SIZE(dict), position = 0;
  if (2 * size != count) return false;
  PyObject *key, *value;
  for (Py_ssize_t index = 0; index < size; ++index) {
    PyDict_Next(dict, &position, &key, &value);
    if (key != expected[index] || value != expected[size + index]) return false;
  }
  return true;
}

// This repeats `sapwood._rules.static_keys._fields`, and compares the result with `fields`.
bool is_unchanged(nb::handle holder, PyObject* fields) {
  PyObject* const* expected = PySequence_Fast_ITEMS(fields);
  Py_ssize_t count = PyTuple_GET_SIZE(fields);
  if (holder.type().is(callbacks.partial)) {
    return holder.attr("func").is(expected[0]) && holder.attr("args").is(expected[1]) &&
           holds_exactly(nb::object(holder.attr("keywords")).ptr(), expected + 2, count - 2);
  }
  return holder.type().is(expected[0]) &&
         holds_exactly(checked(PyObject_GenericGetDict(holder.ptr(), nullptr)).ptr(), expected + 1,
                       count - 1);
}

// `snapshots` is a `sapwood._rules.static_keys.Snapshots`, or null if that has been dropped.
bool are_unchanged(PyObject* value, PyObject* snapshots) {
  if (!snapshots) return false;
  for (Py_ssize_t index = 0; index < PyList_GET_SIZE(snapshots); ++index) {
    PyObject* snapshot = PyList_GET_ITEM(snapshots, index);
    PyObject* holder = PyTuple_GET_ITEM(snapshot, 0);
    if (index == 0 && (holder = target_of(holder)) != value) return false;
    if (!is_unchanged(holder, PyTuple_GET_ITEM(snapshot, 1))) return false;
  }
  return true;
}

}  // namespace

bool RecentAux::make_guards(const StaticValues& values, Guards& guards) {
  if (values.count > kMostValues) return false;
  Refs<kMostValues> snapshots;
  bool has_snapshots = false;
  uint32_t attributes = values.mask;
  for (size_t index = 0, attribute = 0; index < values.count; ++index, ++attribute) {
    while (!(attributes >> attribute & 1)) ++attribute;
    PyObject* value = values.items[index];
    nb::object weak = nb::none();
    if (is_small(value)) {
      guards.owned |= 1 << index;
    } else if (!is_settled(value)) {
      if (!Py_TYPE(value)->tp_weaklistoffset) return false;
      nb::object cached = find_by_id(callbacks.keys_by_id, value);
      if (!cached) return false;
      weak = checked(PyWeakref_NewRef(PyTuple_GET_ITEM(cached.ptr(), 1), nullptr));
      has_snapshots = true;
    }
    if (!(guards.owned >> index & 1) && looks_at_value(values.layout->attributes[attribute].role)) {
      guards.could_be_nodes |= 1 << index;
    }
    snapshots.push_back(weak.ptr());
  }
  if (has_snapshots) guards.snapshots = tuple_of(snapshots);
  return true;
}

NB_NOINLINE nb::object RecentAux::remember(const StaticValues& values, Guards guards,
                                           const AuxRef& interned) {
  const Aux& aux = *interned.aux;
  PyObject* snapshots = guards.snapshots.ptr();
  for (size_t index = 0; index < values.count; ++index) {
    bool is_vouched_for = (guards.owned >> index & 1) ||
                          aux.statics[index] == values.items[index] ||
                          (snapshots && PyTuple_GET_ITEM(snapshots, index) != Py_None);
    if (!is_vouched_for) return {};
  }
  Entry& entry = entry_for(values);
  Entry old = entry;
  entry = {(aux.is_small ? interned.object : aux.self).inc_ref().ptr(),
           guards.snapshots.release().ptr(),
           values.mask,
           static_cast<uint8_t>(values.count),
           guards.owned,
           guards.could_be_nodes,
           !aux.is_small,
           {}};
  for (size_t index = 0; index < values.count; ++index) {
    entry.values[index] = values.items[index];
    if (entry.owned >> index & 1) Py_INCREF(entry.values[index]);
  }
  for (size_t index = 0; index < old.count; ++index) {
    if (old.owned >> index & 1) Py_DECREF(old.values[index]);
  }
  Py_XDECREF(old.snapshots);
  return nb::steal(old.aux);
}

NB_NOINLINE bool RecentAux::guards_hold(const Entry& entry) {
  for (size_t index = 0; index < entry.count; ++index) {
    PyObject* value = entry.values[index];
    PyObject* weak = entry.snapshots ? PyTuple_GET_ITEM(entry.snapshots, index) : Py_None;
    if (weak != Py_None && !are_unchanged(value, target_of(weak))) return false;
    if ((entry.could_be_nodes >> index & 1) && is_node_by_now(value)) return false;
  }
  return true;
}

}  // namespace sapwood
