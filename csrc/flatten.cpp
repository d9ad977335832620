#include "flatten.h"

#include "reader.h"
#include "recent_aux.h"
#include "types.h"

namespace sapwood {
namespace {

RecentAux recent_aux;

// Null, or the dict of the values that are pinned on this instance.
NB_INLINE nb::object pins_of(PyObject* obj) {
  if (PyDict_GET_SIZE(policy.pins_by_id.ptr()) == 0) return {};
  return find_in_dict(policy.pins_by_id, checked(PyLong_FromVoidPtr(obj)));
}

bool is_pinned(nb::handle pins, nb::handle name, nb::handle value) {
  nb::object pinned = find_in_dict(pins, name);
  return pinned && (pinned.is(value) || policy.call("pin_holds", pins, name, value).is(Py_True));
}

NB_INLINE bool goes_to_children(const Layout::Attribute& attribute, PyObject* value,
                                const Attributes& all, nb::handle pins, PyObject* obj) {
  if (!looks_at_value(attribute.rule)) return attribute.rule == Rule::kField;
  if (all.record && checked(PySequence_Contains(all.record, attribute.name))) return true;
  if (pins && attribute.rule != Rule::kDynamic && is_pinned(pins, attribute.name, value)) {
    return false;
  }
  return is_child(attribute.rule, scan(value, true, {all.layout->cls, attribute.name, obj}));
}

NB_INLINE bool split_atoms(const Reading* reading, PyObject* const* array, Peeked& out) {
  if (!reading || reading->record >= 0 || reading->positions.size() > Peeked::kMost) return false;
  const Layout& layout = *reading->layout;
  const uint32_t* position = reading->positions.data();
  Atoms atoms;
  size_t child_count = 0, count = 0;
  uint64_t addresses = address_of(&layout);
  uint32_t bit = 1, mask = 0;
  for (const Layout::Attribute& attribute : layout.attributes) {
    PyObject* value = array[*position++];
    Rule rule = attribute.rule;
    if (rule == Rule::kField || (looks_at_value(rule) && is_plainly_traced(value))) {
      out.children[child_count++] = value;
    } else if (looks_at_value(rule) && is_child(rule, PyLong_CheckExact(value) ? kInt : kOther)) {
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

NB_NOINLINE bool peek_by_names(const Reader& reader, PyObject* obj, Peeked& out) {
  Borrowed values;
  const Reading* reading = reader.find_by_names(obj, values);
  return split_atoms(reading, values.begin(), out);
}

}  // namespace

bool peek(const Reader& reader, PyObject* obj, Peeked& out) {
  if (!kHasGil) return false;  // another thread could free what is borrowed
  if (pins_of(obj)) return false;
  PyObject* const* array;
  const Reading* reading = reader.find_in_place(obj, array);
  return reading ? split_atoms(reading, array, out) : peek_by_names(reader, obj, out);
}

void flatten(Reader& reader, PyObject* obj, Flattened& out) {
  Attributes attributes;
  reader.read(obj, out.stored, attributes);
  const Layout& layout = *attributes.layout;
  nb::object pins = layout.by_value ? pins_of(obj) : nb::object();
  size_t index = 0;
  for (const Layout::Attribute& attribute : layout.attributes) {
    PyObject*& value = attributes.values[index++];
    if (goes_to_children(attribute, value, attributes, pins, obj)) {
      out.children.push_back(std::exchange(value, policy.child.ptr()));
    }
  }
  out.aux = intern(attributes.layout_object, layout, attributes.values.begin(), obj);
}

}  // namespace sapwood
