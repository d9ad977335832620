#include "flatten.h"

#include "node_class.h"
#include "recent_aux.h"
#include "split.h"

namespace sapwood {
namespace {

RecentAux recent_aux;

// The dict of the values that are pinned on this instance, or null.
NB_INLINE nb::object pins_of(const NodeClass& node_class, PyObject* obj) {
  if (PyDict_GET_SIZE(node_class.pins_by_id.ptr()) == 0) return {};
  return find_in_dict(node_class.pins_by_id, checked(PyLong_FromVoidPtr(obj)));
}

NB_NOINLINE AuxRef find_by_value(const StaticValues& values) {
  AuxRef known = find_atoms(values);
  // With more instances in turn than the cache holds, remembering each one would only cost time.
  static uint32_t turn = 0;
  turn = turn * 1664525 + 1013904223;
  if (known.aux && known.aux->is_small && values.count <= RecentAux::kMostValues &&
      turn >> 28 == 0) {
    recent_aux.remember(values, {static_cast<uint8_t>((1 << values.count) - 1), 0, {}}, *known.aux);
  }
  return known;
}

NB_INLINE bool split_by_types(const AttributeOrder* order, PyObject* const* array,
                              FastFlattened& out) {
  if (!order || order->traced_names_at >= 0 || order->positions.size() > FastFlattened::kMost)
    return false;
  const Layout& layout = *order->layout;
  const uint32_t* position = order->positions.data();
  StaticValues statics(layout);
  size_t child_count = 0;
  uint32_t bit = 1;
  for (const Layout::Attribute& attribute : layout.attributes) {
    PyObject* value = array[*position++];
    Role role = attribute.role;
    if (role == Role::kTracedField) {
      if (NB_UNLIKELY(is_array_subclass(value))) return false;
      out.children[child_count++] = value;
    } else if (looks_at_value(role) && is_plainly_traced(value)) {
      out.children[child_count++] = value;
    } else if (looks_at_value(role) &&
               decide_by_holds(role, PyLong_CheckExact(value) ? kInt : kOther)) {
      return false;
    } else {
      statics.add(value, bit);  // This is a guess, which only a wrong split fails to find.
    }
    bit <<= 1;
  }
  out.child_count = child_count;
  out.missed = statics.addresses;
  bool may_have_run_code = false;
  out.aux = recent_aux.find(statics, may_have_run_code);
  if (NB_UNLIKELY(!out.aux.aux) && !may_have_run_code) out.aux = find_by_value(statics);
  return out.aux.aux != nullptr;
}

NB_NOINLINE bool try_by_names(const NodeClass& node_class, PyObject* obj, FastFlattened& out) {
  Borrowed values;
  const AttributeOrder* order = node_class.find_by_names(obj, values);
  return split_by_types(order, values.begin(), out);
}

// Interns the values, and leaves the result where the short path looked for it in vain.
AuxRef intern_and_remember(const Attributes& attributes, PyObject* obj, uint64_t missed) {
  const Layout& layout = *attributes.layout;
  StaticValues statics(layout);
  for (size_t index = 0; index < attributes.values.size(); ++index) {
    PyObject* value = attributes.values[index];
    if (value != callbacks.child.ptr()) statics.add(value, uint32_t{1} << index);
  }
  Guards guards;
  bool can_remember = statics.addresses == missed && RecentAux::make_guards(statics, guards);
  AuxRef aux = intern(attributes.layout_object, layout, attributes.values.begin(), obj);
  if (can_remember) recent_aux.remember(statics, std::move(guards), *aux.aux);
  return aux;
}

}  // namespace

bool try_flatten_fast(const NodeClass& node_class, PyObject* obj, FastFlattened& out) {
  if (!kHasGil) return false;  // Another thread could free what is borrowed.
  if (pins_of(node_class, obj)) return false;
  PyObject* const* array;
  const AttributeOrder* order = node_class.find_in_place(obj, array);
  return order ? split_by_types(order, array, out) : try_by_names(node_class, obj, out);
}

void flatten(NodeClass& node_class, PyObject* obj, uint64_t missed, Flattened& out) {
  Attributes attributes;
  node_class.read(obj, out.stored, attributes);
  const Layout& layout = *attributes.layout;
  nb::object pins = layout.looks_at_values ? pins_of(node_class, obj) : nb::object();
  size_t index = 0;
  for (const Layout::Attribute& attribute : layout.attributes) {
    PyObject*& value = attributes.values[index++];
    Site site{layout.cls, attribute.name, obj};
    if (decide(attribute.role, value, node_class.meet, site, attributes.traced_names, pins)) {
      out.children.push_back(std::exchange(value, callbacks.child.ptr()));
    }
  }
  out.aux = missed && !pins && index <= StaticValues::kMost
                ? intern_and_remember(attributes, obj, missed)
                : intern(attributes.layout_object, layout, attributes.values.begin(), obj);
}

}  // namespace sapwood
