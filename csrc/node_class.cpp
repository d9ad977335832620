#include "node_class.h"

#include "types.h"

namespace sapwood {
namespace {

NB_INLINE void apply(const AttributeOrder& order, PyObject* const* array, Attributes& out) {
  out.layout_object = order.layout_object;
  out.layout = order.layout;
  for (size_t position : order.positions) out.values.push_back(array[position]);
  out.traced_names = order.traced_names_at < 0 ? nullptr : array[order.traced_names_at];
  out.watch = order.watch;
  for (size_t position : order.watched) out.watched.push_back(array[position]);
}

}  // namespace

NodeClass::NodeClass(PyTypeObject* type, nb::tuple slots, nb::object find_order, nb::handle hooks)
    : admit_value(hooks.attr("admit_value")),
      admit_instance(hooks.attr("admit_instance")),
      keep_order(hooks.attr("keep_order")),
      pins_by_id(callbacks.call("pins_in_class", nb::handle(reinterpret_cast<PyObject*>(type)))),
      has_dict_(has_instance_dict(type)),
      find_order_(find_order) {
  nb::handle cls = reinterpret_cast<PyObject*>(type);
  for (nb::handle slot : slots) {
    nb::object name = slot.attr("__name__");
    slots_.push_back(
        {name, slot_offset(slot, type), callbacks.call("slot_for", cls, name).is(slot)});
  }
}

void NodeClass::declare_again(nb::object find_order) {
  AttributeOrder full_slots;  // The old orders die after the lock is released.
  Recent in_place, by_names;
  nb::ft_lock_guard lock(mutex_);
  std::swap(full_slots, full_slots_);
  in_place.swap(in_place_);
  by_names.swap(by_names_);
  std::swap(find_order, find_order_);
}

template <typename Names, typename Values>
NB_INLINE void NodeClass::collect(PyObject* obj, Names& names, Values& values) const {
  // This comes first, because making the dict can start a collection, which can run any code.
  nb::object dict = has_dict_ ? checked(PyObject_GenericGetDict(obj, nullptr)) : nb::object();
  if (!slots_.empty()) {
    nb::ft_object_guard guard(obj);
    for (const Slot& slot : slots_) {
      if (PyObject* value = slot_at(obj, slot.offset)) {
        names.push_back(slot.name.ptr());
        values.push_back(value);
      }
    }
  }
  if (!dict) return;
  if (slots_.empty()) return read_dict(dict.ptr(), names, values);
  Names keys;
  Values entries;
  read_dict(dict.ptr(), keys, entries);
  for (size_t index = 0; index < keys.size(); ++index) {
    auto hides = [key = keys[index]](const Slot& slot) {
      return slot.hides_entry && PyUnicode_Check(key) && !PyUnicode_Compare(slot.name.ptr(), key);
    };
    if (std::any_of(slots_.begin(), slots_.end(), hides)) continue;
    names.push_back(keys[index]);
    values.push_back(entries[index]);
  }
}

// Names are compared by address only.
NB_INLINE const AttributeOrder* NodeClass::match(const Borrowed& names) const {
  for (const AttributeOrder& order : by_names_) {
    PyObject* known = order.names.ptr();
    if (!known || static_cast<size_t>(PyTuple_GET_SIZE(known)) != names.size()) continue;
    size_t agreed = 0;
    while (agreed < names.size() && PyTuple_GET_ITEM(known, agreed) == names[agreed]) ++agreed;
    if (agreed == names.size()) return &order;
  }
  return nullptr;
}

const AttributeOrder* NodeClass::find_by_names(PyObject* obj, Borrowed& values) const {
  if (lies_in_place(obj)) return nullptr;
  Borrowed names;
  collect(obj, names, values);
  return match(names);
}

void NodeClass::read(PyObject* obj, Refs<>& held, Attributes& out) {
  PyObject* const* array;
  const AttributeOrder* order = find_in_place(obj, array);
  auto is_there = [&](uint32_t index) { return array[index] != nullptr; };
  if (order && std::all_of(order->shared.indices.begin(), order->shared.indices.end(), is_there)) {
    apply(*order, array, out);
    for (PyObject* value : out.values) held.push_back(value);
    for (PyObject* value : out.watched) held.push_back(value);
    if (out.traced_names) held.push_back(out.traced_names);
    return;
  }
  if (!lies_in_place(obj)) {
    Borrowed names;
    collect(obj, names, held);
    nb::ft_lock_guard lock(mutex_);
    if ((order = match(names))) return apply(*order, held.begin(), out);
  }
  read_new_order(obj, held, out);
}

NB_NOINLINE void NodeClass::read_new_order(PyObject* obj, Refs<>& held, Attributes& out) {
  Refs<> names;
  held.clear();
  collect(obj, names, held);

  // Note where each value lies, before any Python code can move it.
  AttributeOrder order;
  bool in_place = lies_in_place(obj);
  std::vector<uint32_t> places;
  if (in_place && has_dict_) {
    order.shared = shared_values(obj).order();
    places = order.shared.indices;
  } else if (in_place) {
    for (const Slot& slot : slots_) places.push_back(slot.offset / sizeof(PyObject*));
  }
  in_place &= places.size() == names.size();
  nb::object find_order = [&] {
    nb::ft_lock_guard lock(mutex_);
    return find_order_;
  }();

  nb::object stored = tuple_of(names);
  nb::object answer = find_order(stored, nb::handle(obj));
  if (answer.is_none()) return read_new_order(obj, held, out);
  order.layout_object = answer[0];
  order.layout = &nb::cast<const Layout&>(order.layout_object);
  order.positions.reserve(names.size());
  for (nb::handle position : answer[1]) order.positions.push_back(nb::cast<uint32_t>(position));
  order.traced_names_at = nb::cast<Py_ssize_t>(answer[2]);
  if (!answer[3].is_none()) order.watch = answer[3];
  for (nb::handle position : answer[4]) order.watched.push_back(nb::cast<uint32_t>(position));
  apply(order, held.begin(), out);

  if (in_place) {
    for (uint32_t& position : order.positions) position = places[position];
    for (uint32_t& position : order.watched) position = places[position];
    if (order.traced_names_at >= 0) order.traced_names_at = places[order.traced_names_at];
  } else {
    order.names = stored;
  }
  nb::ft_lock_guard lock(mutex_);
  if (!find_order.is(find_order_)) return;  // The class was declared again meanwhile.
  std::swap(order, !in_place   ? by_names_[next_by_names_++ % by_names_.size()]
                   : has_dict_ ? in_place_[next_in_place_++ % in_place_.size()]
                               : full_slots_);
}

void declare(nb::type_object cls, nb::tuple slots, nb::object find_order, nb::handle hooks) {
  auto* type = reinterpret_cast<PyTypeObject*>(cls.ptr());
  if (NodeClass* node_class = find_node_class(type)) return node_class->declare_again(find_order);
  set_node_class(type, new NodeClass(type, slots, find_order, hooks));
}

}  // namespace sapwood
