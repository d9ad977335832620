#include "flatten.h"

#include "node_class.h"
#include "recent_aux.h"
#include "split.h"

namespace sapwood {
namespace {

RecentAux recent_aux;

// The dict of the values that are pinned on this instance, or null.
NB_INLINE nb::object pins_of(PyObject* obj) {
  if (PyDict_GET_SIZE(callbacks.pins_by_id.ptr()) == 0) return {};
  return find_in_dict(callbacks.pins_by_id, checked(PyLong_FromVoidPtr(obj)));
}

NB_INLINE bool split_atoms(const AttributeOrder* order, PyObject* const* array,
                           FastFlattened& out) {
  if (!order || order->traced_names_at >= 0 || order->positions.size() > FastFlattened::kMost)
    return false;
  const Layout& layout = *order->layout;
  const uint32_t* position = order->positions.data();
  Atoms atoms;
  size_t child_count = 0, count = 0;
  uint64_t addresses = address_of(&layout);
  uint32_t bit = 1, mask = 0;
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
      atoms.items[count++] = value;
      addresses = addresses * 3 + address_of(value);
      mask |= bit;
    }
    bit <<= 1;
  }
  atoms.layout = &layout;
  atoms.addresses = addresses;
  atoms.mask = mask;
  atoms.count = count;
  out.child_count = child_count;
  out.aux = recent_aux.find(atoms);
  if (NB_LIKELY(out.aux.aux != nullptr)) return true;
  out.aux = find_atoms(atoms);
  if (out.aux.aux) out.evicted = recent_aux.remember(atoms, out.aux);
  return out.aux.aux != nullptr;
}

NB_NOINLINE bool try_by_names(const NodeClass& node_class, PyObject* obj, FastFlattened& out) {
  Borrowed values;
  const AttributeOrder* order = node_class.find_by_names(obj, values);
  return split_atoms(order, values.begin(), out);
}

}  // namespace

bool try_flatten_fast(const NodeClass& node_class, PyObject* obj, FastFlattened& out) {
  if (!kHasGil) return false;  // Another thread could free what is borrowed.
  if (pins_of(obj)) return false;
  PyObject* const* array;
  const AttributeOrder* order = node_class.find_in_place(obj, array);
  return order ? split_atoms(order, array, out) : try_by_names(node_class, obj, out);
}

void flatten(NodeClass& node_class, PyObject* obj, Flattened& out) {
  Attributes attributes;
  node_class.read(obj, out.stored, attributes);
  const Layout& layout = *attributes.layout;
  nb::object pins = layout.looks_at_values ? pins_of(obj) : nb::object();
  size_t index = 0;
  for (const Layout::Attribute& attribute : layout.attributes) {
    PyObject*& value = attributes.values[index++];
    Site site{layout.cls, attribute.name, obj};
    if (decide(attribute.role, value, node_class.meet, site, attributes.traced_names, pins)) {
      out.children.push_back(std::exchange(value, callbacks.child.ptr()));
    }
  }
  out.aux = intern(attributes.layout_object, layout, attributes.values.begin(), obj);
}

}  // namespace sapwood
