#include "nodes.h"

#include <array>

#include "memo.h"
#include "tokens.h"

namespace sapwood {

// An instance's kept attributes, in leaf order.
struct Attributes {
  nb::object layout_object;
  const Layout* layout;
  Borrowed values;
  PyObject* record;  // borrowed; null if the instance has none
};

// Reads the instances of one class. Lives for ever, as the class's registration does.
class Node {
 public:
  Node(PyTypeObject* type, nb::tuple slots, nb::dict readings, nb::object read)
      : has_dict_(has_instance_dict(type)), readings_(readings), read_(read) {
    for (nb::handle slot : slots) slots_.push_back({nb::borrow(slot), slot_offset(slot, type)});
  }

  void forget_readings() {
    std::array<Reading, kRecent> old;  // dies after the lock is released
    nb::ft_lock_guard lock(mutex_);
    old.swap(recent_);
    ++generation_;
    memo.forget_all();
  }

  NB_INLINE void read(PyObject* obj, Refs<>& stored, Attributes& out) {
    Borrowed names;  // compared by address only
    collect(obj, names, stored);
    {
      nb::ft_lock_guard lock(mutex_);
      for (const Reading& reading : recent_) {
        if (reading.matches(names.begin(), names.size())) return reading.apply(stored, out);
      }
    }
    read_afresh(obj, stored, out);
  }

  bool has_dict() const { return has_dict_; }
  bool has_slots() const { return !slots_.empty(); }

  // Writes the kept attributes, borrowed, in leaf order. Null unless the instance is ordinary.
  NB_INLINE const Layout* peek(PyObject* obj, PyObject* dict, PyObject** values) const {
    PyObject *names[Peeked::kMost], *stored[Peeked::kMost];
    size_t count = 0, size = slots_.size() + (dict ? PyDict_GET_SIZE(dict) : 0);
    if (size > Peeked::kMost) return nullptr;
    for (const Slot& slot : slots_) {
      names[count] = slot.descriptor.ptr();
      stored[count] = slot_at(obj, slot.offset);
      if (!stored[count++]) return nullptr;
    }
    for (Py_ssize_t position = 0; count < size; ++count) {
      PyDict_Next(dict, &position, &names[count], &stored[count]);
    }
    for (const Reading& reading : recent_) {
      if (!reading.matches(names, count)) continue;
      for (size_t position : reading.positions) *values++ = stored[position];
      return reading.record < 0 ? reading.layout : nullptr;
    }
    return nullptr;
  }

 private:
  static constexpr size_t kRecent = 8;

  struct Slot {
    nb::object descriptor;
    Py_ssize_t offset;
  };

  // `sapwood._backend.interface.Reading`, unboxed.
  struct Reading {
    nb::object stored;
    nb::object layout_object;
    const Layout* layout = nullptr;
    std::vector<size_t> positions;
    Py_ssize_t record = -1;

    NB_INLINE bool matches(PyObject* const* names, size_t count) const {
      if (!layout || static_cast<size_t>(PyTuple_GET_SIZE(stored.ptr())) != count) return false;
      for (size_t index = 0; index < count; ++index) {
        if (PyTuple_GET_ITEM(stored.ptr(), index) != names[index]) return false;
      }
      return true;
    }

    NB_INLINE void apply(const Refs<>& values, Attributes& out) const {
      out.layout_object = layout_object;
      out.layout = layout;
      for (size_t position : positions) out.values.push_back(values[position]);
      out.record = record < 0 ? nullptr : values[record];
    }
  };

  template <typename Names>
  NB_INLINE void collect(PyObject* obj, Names& names, Refs<>& values) const {
    if (!slots_.empty()) {
      nb::ft_object_guard guard(obj);
      for (const Slot& slot : slots_) {
        if (PyObject* value = slot_at(obj, slot.offset)) {
          names.push_back(slot.descriptor.ptr());
          values.push_back(value);
        }
      }
    }
    if (has_dict_) read_dict(checked(PyObject_GenericGetDict(obj, nullptr)).ptr(), names, values);
  }

  uint64_t generation() {
    nb::ft_lock_guard lock(mutex_);
    return generation_;
  }

  NB_NOINLINE void read_afresh(PyObject* obj, Refs<>& stored, Attributes& out) {
    Refs<> names;
    stored.clear();
    collect(obj, names, stored);
    uint64_t started_in = generation();
    Reading reading;
    reading.stored = tuple_of(names);
    nb::object found = find_in_dict(readings_, reading.stored);
    if (!found) found = read_(reading.stored);
    reading.layout_object = found[0];
    reading.layout = &nb::cast<const Layout&>(reading.layout_object);
    for (nb::handle position : found[1]) reading.positions.push_back(nb::cast<size_t>(position));
    reading.record = nb::cast<Py_ssize_t>(found[2]);
    reading.apply(stored, out);

    nb::ft_lock_guard lock(mutex_);
    if (generation_ == started_in) std::swap(reading, recent_[next_recent_++ % kRecent]);
  }

  const bool has_dict_;
  std::vector<Slot> slots_;
  const nb::object readings_, read_;

  nb::ft_mutex mutex_;  // guards what follows; nothing under it runs Python code
  std::array<Reading, kRecent> recent_;
  size_t next_recent_ = 0;
  uint64_t generation_ = 0;
};

namespace {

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

// Whether a fresh split would move this child, or register a placeholder in it.
NB_INLINE bool needs_record(const Layout& layout, const Layout::Attribute& attribute,
                            PyObject* child) {
  if (!looks_at_value(attribute.rule) || is_plainly_traced(child)) return false;
  unsigned found = scan(child, false, {layout.cls, attribute.name, Py_None});
  return (found & kUnseen) || !is_child(attribute.rule, found);
}

NB_INLINE nb::object allocate(PyTypeObject* type) {
#if PY_VERSION_HEX < 0x030C0000  // only an instance from `object.__new__` shares its dict's keys
  return checked(PyBaseObject_Type.tp_new(type, nb::tuple().ptr(), nullptr));
#else
  return checked(type->tp_alloc(type, 0));
#endif
}

bool peek_afresh(const Node& node, PyObject* obj, PyObject* dict, Peeked& out) {
  PyObject* values[Peeked::kMost];
  const Layout* layout = node.peek(obj, dict, values);
  if (!layout) return false;
  uint64_t hash = address_of(layout), atom_hash;
  size_t child_count = 0;
  PyObject** value = values;
  for (const Layout::Attribute& attribute : layout->attributes) {
    Rule rule = attribute.rule;
    if (rule == Rule::kField || (looks_at_value(rule) && is_plainly_traced(*value))) {
      out.children[child_count++] = std::exchange(*value, policy.child.ptr());
    } else if (is_child(rule, PyLong_CheckExact(*value) ? kInt : kOther) ||
               !hash_atom(*value, atom_hash)) {
      return false;
    } else {
      hash = mix(hash, atom_hash);
    }
    ++value;
  }
  out.child_count = child_count;
  out.aux = find_atoms(*layout, values, hash);
  return out.aux.aux != nullptr;
}

}  // namespace

void declare(nb::type_object cls, nb::tuple slots, nb::dict readings, nb::object read) {
  auto* type = reinterpret_cast<PyTypeObject*>(cls.ptr());
  if (Node* node = find_node(type)) return node->forget_readings();
  set_node(type, new Node(type, slots, readings, read));
}

bool peek(Node& node, PyObject* obj, Peeked& out) {
  if (!kHasGil) return false;  // another thread could free what is borrowed
  if (pins_of(obj)) return false;
  if (!node.has_dict()) return peek_afresh(node, obj, nullptr, out);
  nb::object dict = checked(PyObject_GenericGetDict(obj, nullptr));
  if (node.has_slots()) return peek_afresh(node, obj, dict.ptr(), out);
  if (memo.recall(&node, dict.ptr(), out)) return true;
  if (!peek_afresh(node, obj, dict.ptr(), out)) return false;
  memo.remember(&node, dict.ptr(), out);
  return true;
}

void flatten(Node& node, PyObject* obj, Flattened& out) {
  Attributes attributes;
  node.read(obj, out.stored, attributes);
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

nb::object unflatten(const Aux& aux, PyObject* const* children) {
  const Layout& layout = *aux.layout;
  nb::object obj = allocate(layout.type());
  nb::object dict;
  if (layout.uses_dict) dict = checked(PyObject_GenericGetDict(obj.ptr(), nullptr));
  Borrowed recorded;
  size_t index = 0;
  for (const Layout::Attribute& attribute : layout.attributes) {
    PyObject* value = aux.value(index);
    nb::object copy;
    if (value == policy.child.ptr()) {
      value = *children++;
      if (needs_record(layout, attribute, value)) recorded.push_back(attribute.name);
    } else if (!aux.copied.empty() && aux.copied[index]) {
      Site site{layout.cls, attribute.name, Py_None};
      copy = naming_depth_errors(site, value, [&] { return snapshot(value); });
      value = copy.ptr();
    }
    if (attribute.offset) {
      Py_XSETREF(slot_at(obj.ptr(), attribute.offset), Py_NewRef(value));
    } else {
      checked(PyDict_SetItem(dict.ptr(), attribute.name, value));
    }
    ++index;
  }
  if (recorded.size()) {
    dict = checked(PyObject_GenericGetDict(obj.ptr(), nullptr));
    dict[policy.record_name] = tuple_of(recorded);
  }
  if (aux.pins) policy.call("pin", obj, aux.pins);
  if (layout.after) layout.after(obj);
  return obj;
}

}  // namespace sapwood
