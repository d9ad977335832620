// Turns static values into a flat run of tokens, by which they are hashed and compared.
//
// `sapwood._rules.static_keys` has the rules, and keys any value that is not an atom or a plain
// container. For speed, this file reads a string's cached hash and a small int's value from
// CPython's own structs.
#pragma once

#include <cmath>
#include <cstring>

#include "types.h"

namespace sapwood {

inline bool is_hashed_atom(PyTypeObject* type) {
  return type == &PyUnicode_Type || type == &PyLong_Type || type == &PyBytes_Type;
}

// Tells 0.0 from -0.0, and makes all NaNs one.
inline uint64_t float_bits(PyObject* number) {
  double value = PyFloat_AS_DOUBLE(number);
  uint64_t bits;
  std::memcpy(&bits, &value, sizeof bits);
  return std::isnan(value) ? ~uint64_t{0} : bits;
}

// False if the value is no atom. Hashing and comparing atoms runs no Python code, and cannot fail.
NB_INLINE bool hash_atom(PyObject* value, uint64_t& hash) {
  PyTypeObject* type = Py_TYPE(value);
#if !defined(Py_GIL_DISABLED)
  if (type == &PyUnicode_Type && reinterpret_cast<PyASCIIObject*>(value)->hash != -1) {
    hash = reinterpret_cast<PyASCIIObject*>(value)->hash;
    return true;
  }
#endif
#if PY_VERSION_HEX >= 0x030C0000
  auto* integer = reinterpret_cast<PyLongObject*>(value);
  if (type == &PyLong_Type && PyUnstable_Long_IsCompact(integer)) {
    hash = PyUnstable_Long_CompactValue(integer);
    return true;
  }
#endif
  if (is_hashed_atom(type)) {
    hash = type->tp_hash(value);
  } else if (type == &PyBool_Type || value == Py_None) {
    hash = address_of(value);
  } else if (type == &PyFloat_Type) {
    hash = float_bits(value);
  } else {
    return false;
  }
  return true;
}

// Whether the value is an atom that a cache may keep alive.
inline bool is_small_atom(PyObject* value) {
  constexpr Py_ssize_t kLongestText = 256;
  PyTypeObject* type = Py_TYPE(value);
  if (type == &PyUnicode_Type || type == &PyBytes_Type)
    return PyObject_Length(value) <= kLongestText;
  return type == &PyLong_Type || type == &PyFloat_Type || type == &PyBool_Type || value == Py_None;
}

// Whether the value is a callable that Python has yet to clear. Those of NumPy, which take no weak
// references, hold nothing.
inline bool may_hold_a_part(PyObject* value) {
  PyTypeObject* type = Py_TYPE(value);
  return type->tp_call && type->tp_weaklistoffset && !PyType_Check(value) &&
         !find_by_id(callbacks.harmless_callables, value);
}

// Whether the value is a function that its module holds, so that a cache may hold it too.
inline bool is_global_function(PyObject* value) {
  return Py_TYPE(value)->tp_call && find_by_id(callbacks.global_functions, value);
}

// Whether the value will always be allowed, and have the token that it has now. False says nothing.
inline bool is_settled(PyObject* value) {
  return is_keyed_by_type(known_category(value)) && !may_hold_a_part(value);
}

// `other` may be any object.
NB_INLINE bool same_atom(PyObject* atom, PyObject* other) {
  PyTypeObject* type = Py_TYPE(atom);
  if (type != Py_TYPE(other)) return false;
  if (type == &PyUnicode_Type && PyUnicode_IS_COMPACT_ASCII(atom) &&
      PyUnicode_IS_COMPACT_ASCII(other)) {
    Py_ssize_t length = PyUnicode_GET_LENGTH(atom);
    auto text = [](PyObject* ascii) { return reinterpret_cast<PyASCIIObject*>(ascii) + 1; };
    return length == PyUnicode_GET_LENGTH(other) &&
           std::memcmp(text(atom), text(other), length) == 0;
  }
  if (type == &PyFloat_Type) return float_bits(atom) == float_bits(other);
  return is_hashed_atom(type) && nb::steal(type->tp_richcompare(atom, other, Py_EQ)).is(Py_True);
}

// A token is an atom, an object compared by identity, a bracket, or, for every other value, the
// tuple that Python makes its key. Tuples are taken apart, so a tuple token is always a key.
class Tokens {
 public:
  static inline PyObject *open_tuple, *open_list, *open_dict, *close;

  explicit Tokens(const void* layout) : hash_(address_of(layout)) {}

  NB_INLINE void add_marker(PyObject* marker) { push(marker, address_of(marker)); }
  NB_INLINE void add_child() { items_.push_back(callbacks.child.ptr()); }

  NB_INLINE void add(PyObject* value, bool strict, const Site& site) {
    if (add_atom(value)) return;
    unchecked_ = value;
    naming_depth_errors(site, value, [&] { add_other(value, strict, site, 0); });
  }

  uint64_t hash() const { return hash_; }
  nb::object to_tuple() const { return tuple_of(items_); }

  // Whether keeping the tokens alive would hold on to nothing large, and to nothing that might die.
  bool are_small() const {
    constexpr size_t kMostTokens = 64;
    return items_.size() <= kMostTokens &&
           std::all_of(items_.begin(), items_.end(), [](PyObject* item) {
             return is_small_atom(item) || item == callbacks.child.ptr() || item == open_tuple ||
                    item == open_list || item == open_dict || item == close ||
                    is_global_function(item);
           });
  }

  // This may run a user's `__eq__`.
  NB_INLINE bool equal(nb::handle tuple) const {
    if (static_cast<size_t>(PyTuple_GET_SIZE(tuple.ptr())) != items_.size()) return false;
    for (size_t index = 0; index < items_.size(); ++index) {
      PyObject* other = PyTuple_GET_ITEM(tuple.ptr(), index);
      if (items_[index] != other && !same(items_[index], other)) return false;
    }
    return true;
  }

 private:
  NB_INLINE void push(PyObject* token, uint64_t hash) {
    items_.push_back(token);
    hash_ = mix(hash_, hash);
  }

  void push_hashed(PyObject* token) {
    Py_hash_t hash = PyObject_Hash(token);
    if (hash == -1) nb::raise_python_error();
    push(token, hash);
  }

  NB_INLINE bool add_atom(PyObject* value) {
    uint64_t hash;
    if (!hash_atom(value, hash)) return false;
    push(value, hash);
    return true;
  }

  void add_other(PyObject* value, bool strict, const Site& site, int depth) {
    if (depth > callbacks.max_depth) throw TooDeep();
    PyTypeObject* type = Py_TYPE(value);
    if (type == &PyTuple_Type || (!strict && (type == &PyList_Type || type == &PyDict_Type))) {
      if (NB_UNLIKELY(items_.size() > kLongWalk) && unchecked_) {
        callbacks.call("check_tree", std::exchange(unchecked_, {}), site.cls, site.name);
      }
      Refs<> items;
      type == &PyDict_Type ? read_dict(value, items, items) : read_sequence(value, items);
      add_marker(type == &PyTuple_Type ? open_tuple : type == &PyList_Type ? open_list : open_dict);
      for (PyObject* item : items) {
        if (!add_atom(item)) add_other(item, strict, site, depth + 1);
      }
      return add_marker(close);
    }
    TypeCategory category = type_info(value).category;
    auto key = [&] {
      return callbacks.call("static_key", nb::handle(value), strict, site.cls, site.name,
                            site.owner, depth);
    };
    if (!is_keyed_by_type(category)) return push_hashed(key().ptr());
    if (may_hold_a_part(value)) key();  // The key is made only so that a bad value is refused.
    category == TypeCategory::kStaticByValue ? push_hashed(value) : add_marker(value);
  }

  // Compares two tokens that are known not to be one object.
  static bool same(PyObject* first, PyObject* second) {
    PyTypeObject* type = Py_TYPE(first);
    if (type != Py_TYPE(second)) return false;
    if (type == &PyFloat_Type || is_hashed_atom(type)) return same_atom(first, second);
    bool by_value =
        type == &PyTuple_Type || type_info(first).category == TypeCategory::kStaticByValue;
    return by_value && checked(PyObject_RichCompareBool(first, second, Py_EQ));
  }

  Refs<> items_;
  uint64_t hash_;
  nb::handle unchecked_;  // This is the attribute's value, until Python has seen to its size.
};

}  // namespace sapwood
