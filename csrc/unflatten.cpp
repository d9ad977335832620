#include "unflatten.h"

#include "shared_values.h"
#include "split.h"

namespace sapwood {
namespace {

NB_NOINLINE void fill_dict(const Layout& layout, PyObject* obj, PyObject* const* values,
                           PyObject* const* children) {
  nb::object dict = checked(PyObject_GenericGetDict(obj, nullptr));
  size_t count = 0;
  for (const Layout::Attribute& attribute : layout.attributes) {
    PyObject* value = *values++;
    if (value == callbacks.child.ptr()) value = *children++;
    if (attribute.offset) continue;
    checked(PyDict_SetItem(dict.ptr(), attribute.name, value));
    ++count;
  }
  SharedValues shared = SharedValues::of(obj);
  if (shared && shared.size() == count) layout.shared_indices = shared.order().indices;
}

// `values` has one item for each attribute. Where that is `callbacks.child`, a child is taken.
NB_INLINE nb::object build(const Layout& layout, PyObject* const* values,
                           PyObject* const* children) {
  nb::object obj = allocate_instance(layout.type());
  SharedValues shared =
      layout.shared_indices.empty() ? SharedValues() : SharedValues::of(obj.ptr());
  if (layout.uses_dict && !shared) fill_dict(layout, obj.ptr(), values, children);
  const uint32_t* index = layout.shared_indices.data();
  PyObject* marker = callbacks.child.ptr();
  for (const Layout::Attribute& attribute : layout.attributes) {
    PyObject* value = *values++;
    if (value == marker) value = *children++;
    if (attribute.offset) {
      Py_XSETREF(slot_at(obj.ptr(), attribute.offset), Py_NewRef(value));
    } else if (shared) {
      shared.append(*index++, value);
    }
  }
  return obj;
}

NB_NOINLINE nb::object unflatten_in_full(const Aux& aux, PyObject* const* children) {
  const Layout& layout = *aux.layout;
  Borrowed values, traced_names;
  Refs<2> copies;
  PyObject* const* child = children;
  for (const Layout::Attribute& attribute : layout.attributes) {
    PyObject* value = aux.value(values.size());
    if (value == callbacks.child.ptr()) {
      if (needs_traced_name(layout, attribute, *child++)) traced_names.push_back(attribute.name);
    } else if (!aux.copied.empty() && aux.copied[values.size()]) {
      Site site{layout.cls, attribute.name, Py_None};
      nb::object copy = naming_depth_errors(site, value, [&] { return snapshot(value); });
      copies.push_back(value = copy.ptr());
    }
    values.push_back(value);
  }
  nb::object obj = build(layout, values.begin(), children);
  if (traced_names.size()) {
    checked(PyObject_GenericGetDict(obj.ptr(), nullptr))[callbacks.traced_names_key] =
        tuple_of(traced_names);
  }
  if (aux.pins) callbacks.call("pin", obj, aux.pins);
  if (layout.after_rebuild) layout.after_rebuild(obj);
  return obj;
}

NB_INLINE nb::object unflatten_either_way(const Aux& aux, PyObject* const* children) {
  const Layout& layout = *aux.layout;
  auto is_plain = [](PyObject* child) {
    return PyFloat_CheckExact(child) || is_plainly_traced(child);
  };
  if (aux.is_simple &&
      (!layout.looks_at_values || std::all_of(children, children + aux.child_count, is_plain))) {
    return build(layout, PySequence_Fast_ITEMS(aux.values.ptr()), children);
  }
  return unflatten_in_full(aux, children);
}

NB_NOINLINE nb::object unflatten_and_tell_of_tracers(const Aux& aux, PyObject* const* children) {
  nb::object obj = unflatten_either_way(aux, children);
  auto is_tracer = [](PyObject* child) {
    return !PyFloat_CheckExact(child) && PyObject_TypeCheck(child, callbacks.tracer);
  };
  if (std::any_of(children, children + aux.child_count, is_tracer)) aux.layout->on_tracers(obj);
  return obj;
}

}  // namespace

nb::object unflatten(const Aux& aux, PyObject* const* children) {
  return NB_UNLIKELY(aux.layout->on_tracers.is_valid())
             ? unflatten_and_tell_of_tracers(aux, children)
             : unflatten_either_way(aux, children);
}

}  // namespace sapwood
