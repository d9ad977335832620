// Direct access to the attributes of an ordinary instance.
//
// CPython keeps such an instance's attribute names once, in its class (PEP 412), and makes no
// `__dict__` object until someone asks for it. Asking costs time and memory, and the public API has
// no other way in. This is the one file that knows how CPython lays those values out, and it is
// trusted only once a probe has shown it to be right. Until then, on a version that it does not
// list, and on free-threaded builds, `of` finds nothing, and callers use the `__dict__`.
#pragma once

#include <cstring>
#include <vector>

#include "refs.h"

namespace sapwood {

#if PY_VERSION_HEX < 0x030F0000 && !defined(Py_GIL_DISABLED) && !defined(PYPY_VERSION)
#define SAPWOOD_KNOWS_LAYOUT 1
#endif

// An instance with no attributes, made without running any of its class's code.
NB_INLINE nb::object allocate_instance(PyTypeObject* type) {
  // Before Python 3.13, an instance from `tp_alloc` would share no keys with its class.
  if (PY_VERSION_HEX < 0x030D0000 && type->tp_dictoffset != 0) {
    return checked(PyBaseObject_Type.tp_new(type, nb::tuple().ptr(), nullptr));
  }
  return checked(type->tp_alloc(type, 0));
}

// An array of values, and the order in which they were set. Within one class, an index always
// stands for the same name, and fits every instance. It is valid only until Python code next runs.
class SharedValues {
 public:
  // Tries the layout on instances of an ordinary class that has had none yet. From then on, it is
  // used if and only if the result is true.
  static bool prove(nb::type_object cls);
  static bool is_proved() { return type_flag_ != 0; }

  // The result is false if the instance has no `__dict__`, or one with keys of its own.
  static NB_INLINE SharedValues of([[maybe_unused]] PyObject* obj) {
    SharedValues shared;
#ifdef SAPWOOD_KNOWS_LAYOUT
    PyTypeObject* type = Py_TYPE(obj);
    if (!(type->tp_flags & type_flag_)) return shared;
    shared.base_ = in_instance(obj);
    if (shared.base_) return shared;
    auto* dict = reinterpret_cast<PyDictObject**>(obj)[-3];
    if (dict && dict->ma_keys == reinterpret_cast<PyHeapTypeObject*>(type)->ht_cached_keys) {
      shared.base_ = reinterpret_cast<uint8_t*>(dict->ma_values);
    }
#endif
    return shared;
  }

  explicit operator bool() const { return base_ != nullptr; }
  size_t size() const { return size_byte(); }

  // Which attributes an instance has, and in what order.
  struct Order {
    std::vector<uint32_t> indices;  // The index of each, in the order of the `__dict__`.
    uint64_t word = 0, mask = 0;    // The first few of those, as they lie in one word of memory.
  };

  Order order() const {
    Order order;
    uint8_t mask[sizeof order.mask] = {};
    for (size_t position = 0; position < size(); ++position) {
      order.indices.push_back(order_byte(position));
      if (position < kOrderBytesInWord) mask[&order_byte(position) - order_word()] = 0xFF;
    }
    std::memcpy(&order.mask, mask, sizeof mask);
    order.word = size() ? load(order_word()) & order.mask : 0;
    return order;
  }

  // Even so, a value is null while `dict.clear` is running a finalizer.
  NB_INLINE bool has_order(const Order& expected) const {
    size_t count = size();
    if (count != expected.indices.size()) return false;
    if (count && (load(order_word()) & expected.mask) != expected.word) return false;
    for (size_t position = kOrderBytesInWord; position < count; ++position) {
      if (order_byte(position) != expected.indices[position]) return false;
    }
    return true;
  }

  PyObject** items() const { return reinterpret_cast<PyObject**>(base_) + kWordsBeforeItems; }

  PyObject* in_order(size_t position) const { return items()[order_byte(position)]; }

  // Call this only on a new instance, which has no `__dict__` object to keep in step.
  NB_INLINE void append(uint32_t index, PyObject* value) {
    items()[index] = Py_NewRef(value);
    order_byte(size_byte()++) = static_cast<uint8_t>(index);
  }

 private:
  // CPython pads the order to whole words.
  static NB_INLINE uint64_t load(const uint8_t* bytes) {
    uint64_t word;
    std::memcpy(&word, bytes, sizeof word);
    return word;
  }

#if PY_VERSION_HEX >= 0x030D0000
  // The bytes capacity, size, embedded and valid; then the values; then the order.
  static uint8_t* in_instance(PyObject* obj) {
    if (!(Py_TYPE(obj)->tp_flags & Py_TPFLAGS_INLINE_VALUES)) return nullptr;
    uint8_t* base = reinterpret_cast<uint8_t*>(obj) + Py_TYPE(obj)->tp_basicsize;
    return base[3] ? base : nullptr;
  }
  static constexpr size_t kWordsBeforeItems = 1;
  uint8_t& size_byte() const { return base_[1]; }
  uint8_t& order_byte(size_t position) const {
    return reinterpret_cast<uint8_t*>(items() + base_[0])[position];
  }
  static constexpr size_t kOrderBytesInWord = 8;
  const uint8_t* order_word() const { return &order_byte(0); }
#else
  // The order, backwards; then the size and one more byte; then the values, where `base_` points.
  static uint8_t* in_instance(PyObject* obj) {
    auto* before = reinterpret_cast<uint8_t**>(obj);
    if (PY_VERSION_HEX < 0x030C0000) return before[-4];
    return address_of(before[-3]) & 1 ? before[-3] + 1 : nullptr;  // An even word is the dict.
  }
  static constexpr size_t kWordsBeforeItems = 0;
  uint8_t& size_byte() const { return base_[-2]; }
  uint8_t& order_byte(size_t position) const { return *(base_ - 3 - position); }
  static constexpr size_t kOrderBytesInWord = 6;
  const uint8_t* order_word() const { return base_ - 8; }
#endif

  static inline unsigned long type_flag_ = 0;  // Classes with this flag are read. None has 0.
  uint8_t* base_ = nullptr;
};

}  // namespace sapwood
