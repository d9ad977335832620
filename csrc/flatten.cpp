#include "flatten.h"

#include "dict_order.h"
#include "node_class.h"
#include "proofs.h"
#include "recent_aux.h"
#include "split.h"

namespace sapwood {
namespace {

RecentAux recent_aux;

// The dict of the values that are pinned on this instance, or null.
NB_INLINE nb::object pins_of(const NodeClass& node_class, PyObject* obj) {
  if (PyDict_GET_SIZE(node_class.pins_by_id.ptr()) == 0) return {};
  return find_by_id(node_class.pins_by_id, obj);
}

SAPWOOD_INLINES_CALLS NB_NOINLINE bool find_by_value(const StaticValues& values,
                                                     FastFlattened& out) {
  out.aux = find_atoms(values);
  // Such values are static only on the instance that pins them, so the guess at the split is wrong.
  if (out.aux.aux && out.aux.aux->pins) out.aux = {};
  // With more instances in turn than the cache holds, remembering each one would only cost time.
  static uint32_t turn = 0;
  turn = turn * 1664525 + 1013904223;
  if (turn >> 27 == 0 && out.aux.aux && out.aux.aux->is_small &&
      values.count <= RecentAux::kMostValues) {
    auto all = static_cast<uint8_t>((1 << values.count) - 1);
    out.evicted = recent_aux.remember(values, {all, 0, {}}, out.aux);
  }
  return out.aux.aux != nullptr;
}

// Works out the split from roles and types. For the static values this is only a guess, but no
// aux data is accepted under a wrong one.
bool guess_split(const AttributeOrder& order, PyObject* const* array) {
  if (order.traced_names_at >= 0 || order.positions.size() > Split::kMost) return false;
  Split& split = order.last_split;
  split.is_known = false;
  split.mask = split.by_value = split.child_count = split.static_count = 0;
  for (size_t index = 0; index < order.positions.size(); ++index) {
    uint32_t position = order.positions[index];
    PyObject* value = array[position];
    Role role = order.layout->attributes[index].role;
    if (!value) return false;
    if (role == Role::kTracedField || (looks_at_value(role) && is_plainly_traced(value))) {
      split.by_value |= uint32_t{role != Role::kTracedField} << split.child_count;
      split.children[split.child_count++] = position;
    } else if (looks_at_value(role) &&
               decide_by_holds(role, PyLong_CheckExact(value) ? kInt : kOther)) {
      return false;
    } else {
      split.mask |= uint32_t{1} << index;
      split.statics[split.static_count++] = position;
    }
  }
  return split.is_known = true;
}

// The result is false if a child does not fit the order's last split.
NB_INLINE bool take_values(const AttributeOrder& order, PyObject* const* array, FastFlattened& out,
                           StaticValues& statics) {
  const Split& split = order.last_split;
  size_t child_count = out.child_count = split.child_count;
  for (size_t index = 0; index < child_count; ++index) {
    PyObject* child = out.children[index] = array[split.children[index]];
    if (NB_UNLIKELY(!child)) return false;
    if (PyFloat_CheckExact(child)) continue;
    if (split.by_value >> index & 1 ? !is_plainly_traced(child)
                                    : is_array_subclass(child) || may_hold_unsorted_dict(child)) {
      return false;
    }
  }
  for (size_t index = 0, count = split.static_count; index < count; ++index) {
    statics.add(array[split.statics[index]]);
  }
  statics.mask = split.mask;
  return true;
}

NB_INLINE bool try_split(const AttributeOrder& order, PyObject* const* array, FastFlattened& out) {
  StaticValues statics(*order.layout);
  if (NB_UNLIKELY(!order.last_split.is_known) || !take_values(order, array, out, statics))
    return false;
  RecentAux::Outcome outcome = recent_aux.find(statics, out.aux);
  if (NB_LIKELY(outcome == RecentAux::kFound)) return true;
  out.missed = statics.addresses;
  out.is_spoilt = outcome == RecentAux::kSpoilt;
  return !out.is_spoilt && find_by_value(statics, out);
}

// This is for an instance that splits in another way than the last.
NB_NOINLINE bool try_new_split(const AttributeOrder& order, PyObject* const* array,
                               FastFlattened& out) {
  if (out.is_spoilt) return false;
  uint64_t last_mask = order.last_split.is_known ? order.last_split.mask : ~uint64_t{0};
  return guess_split(order, array) && order.last_split.mask != last_mask &&
         try_split(order, array, out);
}

NB_INLINE bool try_order(const AttributeOrder& order, PyObject* const* array, FastFlattened& out) {
  if (NB_UNLIKELY(order.watch.is_valid()) &&
      !is_plainly_proven(order.watch.ptr(), array, order.watched))
    return false;
  return try_split(order, array, out) || try_new_split(order, array, out);
}

NB_NOINLINE bool try_by_names(const NodeClass& node_class, PyObject* obj, FastFlattened& out) {
  Borrowed values;
  const AttributeOrder* order = node_class.find_by_names(obj, values);
  return order && try_order(*order, values.begin(), out);
}

// Interns the values, and leaves the result where the short path looked for it in vain.
AuxRef intern_and_remember(const Attributes& attributes, PyObject* obj, uint64_t missed) {
  const Layout& layout = *attributes.layout;
  StaticValues statics(layout);
  for (size_t index = 0; index < attributes.values.size(); ++index) {
    PyObject* value = attributes.values[index];
    if (value == callbacks.child.ptr()) continue;
    statics.add(value);
    statics.mask |= uint32_t{1} << index;
  }
  Guards guards;
  bool can_remember = statics.addresses == missed && RecentAux::make_guards(statics, guards);
  AuxRef aux = intern(attributes.layout_object, layout, attributes.values.begin(), obj);
  if (can_remember) recent_aux.remember(statics, std::move(guards), aux).reset();
  return aux;
}

void flatten_once(NodeClass& node_class, PyObject* obj, uint64_t missed, Flattened& out) {
  Attributes attributes;
  node_class.read(obj, out.stored, attributes);
  if (attributes.watch && !is_proven(attributes.watch.ptr(), attributes.watched) &&
      !attributes.watch.attr("prove")(nb::handle(obj)).is(Py_True)) {
    throw ReadAgain();
  }
  const Layout& layout = *attributes.layout;
  nb::object pins = layout.looks_at_values ? pins_of(node_class, obj) : nb::object();
  size_t index = 0;
  for (const Layout::Attribute& attribute : layout.attributes) {
    PyObject*& value = attributes.values[index++];
    Site site{layout.cls, attribute.name, obj};
    if (decide(attribute.role, value, node_class.admit_value, site, attributes.traced_names,
               pins)) {
      out.children.push_back(std::exchange(value, callbacks.child.ptr()));
    }
  }
  out.aux = missed && !pins && index <= StaticValues::kMost
                ? intern_and_remember(attributes, obj, missed)
                : intern(attributes.layout_object, layout, attributes.values.begin(), obj);
  auto is_suspect = [](PyObject* child) { return may_hold_unsorted_dict(child); };
  if (std::any_of(out.children.begin(), out.children.end(), is_suspect)) {
    out.aux.object = node_class.keep_order(out.aux.object, tuple_of(out.children));
    out.aux.aux = &nb::cast<const Aux&>(out.aux.object);
  }
}

}  // namespace

bool try_flatten_fast(const NodeClass& node_class, PyObject* obj, FastFlattened& out) {
  if (!kHasGil) return false;  // Another thread could free what is borrowed.
  if (pins_of(node_class, obj)) return false;
  PyObject* const* array;
  const AttributeOrder* order = node_class.find_in_place(obj, array);
  return order ? try_order(*order, array, out) : try_by_names(node_class, obj, out);
}

void flatten(NodeClass& node_class, PyObject* obj, uint64_t missed, Flattened& out) {
  while (true) {
    try {
      return flatten_once(node_class, obj, missed, out);
    } catch (ReadAgain&) {
      missed = 0;
      out.children.clear();
      out.stored.clear();
    }
  }
}

}  // namespace sapwood
