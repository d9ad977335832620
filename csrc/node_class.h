// Reads the instances of one registered class: finds their layout, and where its attributes lie.
//
// Python works out an `AttributeOrder` once for each attribute set. A `NodeClass` keeps the last
// few, and recognizes an instance that one of them fits without hashing any name.
#pragma once

#include <array>
#include <vector>

#include "layout.h"
#include "shared_values.h"

namespace sapwood {

// Where the short path expects an instance's children and static values.
struct Split {
  static constexpr size_t kMost = 32;

  bool is_known = false;
  uint8_t child_count = 0, static_count = 0;
  uint32_t mask = 0;      // It says which of the layout's attributes are static.
  uint32_t by_value = 0;  // It says which children are traced only for what they hold.
  uint32_t children[kMost], statics[kMost];  // These are positions in the matched array.
};

// `sapwood._backend.interface.AttributeOrder`, unboxed, with what identifies the instances that it
// fits.
struct AttributeOrder {
  nb::object layout_object;
  const Layout* layout = nullptr;
  std::vector<uint32_t> positions;  // The layout's attributes lie here in the matched array.
  Py_ssize_t traced_names_at = -1;
  nb::object watch;  // It is null unless instances need a proof.
  std::vector<uint32_t> watched;

  nb::object names;            // It is a tuple of the stored names, or null if matched in place.
  SharedValues::Order shared;  // It identifies an instance with SharedValues.
  mutable Split last_split;    // Instances that are alike usually split alike.
};

// An instance's kept attributes, in leaf order.
struct Attributes {
  nb::object layout_object;
  const Layout* layout;
  Borrowed values;
  PyObject* traced_names;  // It is borrowed, and null if the instance has none.
  nb::object watch;
  Borrowed watched;
};

// It lives for ever, as the class's registration does.
class NodeClass {
 public:
  NodeClass(PyTypeObject* type, nb::tuple slots, nb::object find_order, nb::handle hooks);

  // Forgets every order, because the class's rules have changed.
  void declare_again(nb::object find_order);

  const nb::object admit_value, admit_instance,
      keep_order;               // These are `sapwood._backend.interface.Hooks`.
  const nb::object pins_by_id;  // This dict has the pins of this class's instances.

  // `held` keeps the values alive.
  void read(PyObject* obj, Refs<>& held, Attributes& out);

  // The order of an ordinary instance, and the array inside it that the positions refer to. Null
  // for any other instance, or if `read` has not seen its like lately. Runs no Python code. A value
  // in the array is null if the instance is in the middle of being cleared.
  NB_INLINE const AttributeOrder* find_in_place(PyObject* obj, PyObject* const*& array) const {
    if (!has_dict_) {
      array = reinterpret_cast<PyObject**>(obj);
      return has_every_slot(obj) && full_slots_.layout ? &full_slots_ : nullptr;
    }
    SharedValues shared = shared_values(obj);
    if (!shared) return nullptr;
    array = shared.items();
    for (const AttributeOrder& order : in_place_) {
      if (shared.has_order(order.shared) && order.layout) return &order;
    }
    return nullptr;
  }

  // As `find_in_place`, for an instance whose values must be copied out to `values`.
  const AttributeOrder* find_by_names(PyObject* obj, Borrowed& values) const;

 private:
  struct Slot {
    nb::object name;
    Py_ssize_t offset;
    bool hides_entry;  // Whether Python reads this slot, and never a `__dict__` entry of its name.
  };
  using Recent = std::array<AttributeOrder, 8>;

  NB_INLINE bool has_every_slot(PyObject* obj) const {
    if (!kHasGil) return false;  // Another thread could free what is borrowed.
    for (const Slot& slot : slots_) {
      if (!slot_at(obj, slot.offset)) return false;
    }
    return true;
  }

  NB_INLINE SharedValues shared_values(PyObject* obj) const {
    return slots_.empty() ? SharedValues::of(obj) : SharedValues();
  }

  bool lies_in_place(PyObject* obj) const {
    return has_dict_ ? static_cast<bool>(shared_values(obj)) : has_every_slot(obj);
  }

  template <typename Names, typename Values>
  void collect(PyObject* obj, Names& names, Values& values) const;
  const AttributeOrder* match(const Borrowed& names) const;
  void read_new_order(PyObject* obj, Refs<>& held, Attributes& out);

  const bool has_dict_;
  std::vector<Slot> slots_;

  nb::ft_mutex mutex_;  // It guards what follows. Nothing under it runs Python code.
  nb::object find_order_;
  AttributeOrder full_slots_;
  Recent in_place_, by_names_;
  size_t next_in_place_ = 0, next_by_names_ = 0;
};

// Starts to handle a class, or starts afresh. `sapwood._backend.interface` has the contract.
void declare(nb::type_object cls, nb::tuple slots, nb::object find_order, nb::handle hooks);

}  // namespace sapwood
