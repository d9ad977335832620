// Reads the instances of one class: finds their layout, and where its attributes lie.
#pragma once

#include <array>
#include <vector>

#include "layout.h"
#include "shared_values.h"

namespace sapwood {

// `sapwood._backend.interface.Reading`, unboxed, with what identifies the instances that it fits.
struct Reading {
  nb::object layout_object;
  const Layout* layout = nullptr;
  std::vector<uint32_t> positions;  // of the layout's attributes, in the array that was matched
  Py_ssize_t record = -1;

  nb::object names;               // a tuple of the stored names; null if matched in place
  std::vector<uint32_t> indices;  // in place, for an instance with SharedValues
};

// An instance's kept attributes, in leaf order.
struct Attributes {
  nb::object layout_object;
  const Layout* layout;
  Borrowed values;
  PyObject* record;  // borrowed; null if the instance has none
};

// Lives for ever, as the class's registration does.
class Reader {
 public:
  Reader(PyTypeObject* type, nb::tuple slots, nb::dict readings, nb::object read);

  void forget_readings();

  // `held` keeps the values alive.
  void read(PyObject* obj, Refs<>& held, Attributes& out);

  // The reading of an ordinary instance, and the array inside it that the positions refer to. Null
  // for any other instance, or if `read` has not seen its like lately. Runs no Python code.
  NB_INLINE const Reading* find_in_place(PyObject* obj, PyObject* const*& array) const {
    if (!has_dict_) {
      array = reinterpret_cast<PyObject**>(obj);
      return has_every_slot(obj) && full_slots_.layout ? &full_slots_ : nullptr;
    }
    SharedValues shared = shared_values(obj);
    if (!shared) return nullptr;
    array = shared.items();
    for (const Reading& reading : in_place_) {
      if (shared.has_indices(reading.indices) && reading.layout) return &reading;
    }
    return nullptr;
  }

  // As `find_in_place`, for an instance whose values must be copied out to `values`.
  const Reading* find_by_names(PyObject* obj, Borrowed& values) const;

 private:
  struct Slot {
    nb::object descriptor;
    Py_ssize_t offset;
  };
  using Recent = std::array<Reading, 8>;

  NB_INLINE bool has_every_slot(PyObject* obj) const {
    if (!kHasGil) return false;  // another thread could free what is borrowed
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
  const Reading* match(const Borrowed& names) const;
  void read_afresh(PyObject* obj, Refs<>& held, Attributes& out);

  const bool has_dict_;
  std::vector<Slot> slots_;
  const nb::object readings_, read_;

  nb::ft_mutex mutex_;  // guards what follows; nothing under it runs Python code
  Reading full_slots_;
  Recent in_place_, by_names_;
  size_t next_in_place_ = 0, next_by_names_ = 0;
  uint64_t generation_ = 0;
};

// Starts, or starts afresh, to handle a class. `read` is called for what `readings` lacks.
void declare(nb::type_object cls, nb::tuple slots, nb::dict readings, nb::object read);

}  // namespace sapwood
