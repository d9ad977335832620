// Small vectors of Python references, and helpers for the C API. Every other file builds on these.
//
// The vectors stay on the stack for the sizes that real nodes have. `Refs` owns its items, and
// `Borrowed` does not, so a `Borrowed` is safe only while something else does.
#pragma once

#include <nanobind/nanobind.h>

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <utility>

// A function with this has all that it calls inlined, even from other files, unless NB_NOINLINE.
#ifdef __GNUC__
#define SAPWOOD_INLINES_CALLS __attribute__((flatten))
#else
#define SAPWOOD_INLINES_CALLS
#endif

namespace sapwood {

namespace nb = nanobind;

#ifdef Py_GIL_DISABLED
constexpr bool kHasGil = false;
#else
constexpr bool kHasGil = true;
#endif

// The items must be trivially copyable.
template <typename T, size_t kInline>
class SmallVector {
 public:
  SmallVector() {}  // With `= default`, `inline_` might be zeroed.
  SmallVector(const SmallVector&) = delete;
  SmallVector& operator=(const SmallVector&) = delete;
  ~SmallVector() {
    if (data_ != inline_) delete[] data_;
  }

  NB_INLINE void push_back(T item) {
    if (NB_UNLIKELY(size_ == capacity_)) grow();
    data_[size_++] = item;
  }
  void clear() { size_ = 0; }
  size_t size() const { return size_; }
  T& operator[](size_t index) { return data_[index]; }
  const T& operator[](size_t index) const { return data_[index]; }
  const T* begin() const { return data_; }
  const T* end() const { return data_ + size_; }

 private:
  NB_NOINLINE void grow() {
    T* larger = new T[capacity_ * 2];
    std::copy_n(data_, size_, larger);
    if (data_ != inline_) delete[] data_;
    data_ = larger;
    capacity_ *= 2;
  }

  T* data_ = inline_;
  size_t size_ = 0;
  size_t capacity_ = kInline;
  T inline_[kInline];
};

// Someone else keeps these alive.
using Borrowed = SmallVector<PyObject*, 16>;

// Owns a reference to each item, so that user code which runs meanwhile cannot free one.
template <size_t kInline = 16>
class Refs {
 public:
  Refs() {}
  ~Refs() { clear(); }

  NB_INLINE void push_back(PyObject* item) {
    items_.push_back(item);
    Py_INCREF(item);
  }
  void clear() {
    for (PyObject* item : items_) Py_DECREF(item);
    items_.clear();
  }
  size_t size() const { return items_.size(); }
  PyObject* operator[](size_t index) const { return items_[index]; }
  PyObject* const* begin() const { return items_.begin(); }
  PyObject* const* end() const { return items_.end(); }

 private:
  SmallVector<PyObject*, kInline> items_;
};

// Takes over the result of a C API call, or throws its error.
NB_INLINE nb::object checked(PyObject* result) {
  if (NB_UNLIKELY(!result)) nb::raise_python_error();
  return nb::steal(result);
}

NB_INLINE int checked(int status) {
  if (NB_UNLIKELY(status < 0)) nb::raise_python_error();
  return status;
}

inline nb::object tuple_of(PyObject* const* items, size_t count) {
  nb::object tuple = checked(PyTuple_New(count));
  for (size_t index = 0; index < count; ++index) {
    PyTuple_SET_ITEM(tuple.ptr(), index, Py_NewRef(items[index]));
  }
  return tuple;
}

template <typename Items>
nb::object tuple_of(const Items& items) {
  return tuple_of(items.begin(), items.size());
}

// Copies out the items of an exact tuple or list, which user code might otherwise resize.
template <typename Items>
void read_sequence(PyObject* sequence, Items& items) {
  nb::ft_object_guard guard(sequence);
  for (Py_ssize_t index = 0; index < PySequence_Fast_GET_SIZE(sequence); ++index) {
    items.push_back(PySequence_Fast_GET_ITEM(sequence, index));
  }
}

template <typename Keys, typename Values>
NB_INLINE void read_dict(PyObject* dict, Keys& keys, Values& values) {
  nb::ft_object_guard guard(dict);
  PyObject *key, *value;
  Py_ssize_t position = 0;
  for (Py_ssize_t left = PyDict_GET_SIZE(dict); left > 0; --left) {
    if (!PyDict_Next(dict, &position, &key, &value)) break;
    keys.push_back(key);
    values.push_back(value);
  }
}

// The value, or a null object if the key is absent.
inline nb::object find_in_dict(nb::handle dict, nb::handle key) {
#if PY_VERSION_HEX >= 0x030D0000
  PyObject* value;
  checked(PyDict_GetItemRef(dict.ptr(), key.ptr(), &value));
  return nb::steal(value);
#else
  PyObject* value = PyDict_GetItemWithError(dict.ptr(), key.ptr());
  if (!value && PyErr_Occurred()) nb::raise_python_error();
  return nb::borrow(value);
#endif
}

NB_NOINLINE inline nb::object find_by_id(nb::handle dict, PyObject* obj) {
  return find_in_dict(dict, checked(PyLong_FromVoidPtr(obj)));
}

// This is `Py_NewRef`, for a reference that is about to be dropped. From Python 3.12 on, that
// writes half of the count while `Py_DECREF` reads all of it, which stalls the processor.
NB_INLINE PyObject* brief_reference(PyObject* object) {
#if defined(Py_GIL_DISABLED) || defined(Py_REF_DEBUG) || PY_VERSION_HEX >= 0x030E0000
  Py_INCREF(object);
#else
  Py_SET_REFCNT(object, Py_REFCNT(object) + 1);
#endif
  return object;
}

NB_INLINE uint64_t mix(uint64_t hash, uint64_t word) {
  hash = (hash ^ word) * 0x9E3779B97F4A7C15u;
  return hash ^ (hash >> 32);
}

NB_INLINE uintptr_t address_of(const void* pointer) { return reinterpret_cast<uintptr_t>(pointer); }

}  // namespace sapwood
