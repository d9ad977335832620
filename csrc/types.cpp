#include "types.h"

#include <unordered_map>

namespace sapwood {
namespace {

// Nothing under `mutex` runs Python code.
class TypeTable {
 public:
  NB_INLINE bool find(PyTypeObject* type, TypeInfo& info) {
    nb::ft_lock_guard lock(mutex_);
    Front& front = front_for(type);
    if (NB_UNLIKELY(front.type != type) && !load(type, front)) return false;
    info = front.info;
    return true;
  }

  // Returns whether the type is new here. Only a node_class replaces an earlier entry.
  bool add(PyTypeObject* type, TypeInfo info) {
    nb::ft_lock_guard lock(mutex_);
    auto [entry, is_new] = all_.emplace(type, info);
    if (info.node_class) entry->second = info;
    front_for(type).type = nullptr;
    return is_new;
  }

  void erase(PyTypeObject* type) {
    nb::ft_lock_guard lock(mutex_);
    all_.erase(type);
    front_for(type).type = nullptr;
  }

 private:
  // A direct-mapped cache stands in front of the map, since every leaf's type is looked up.
  struct Front {
    PyTypeObject* type;
    TypeInfo info;
  };
  static constexpr size_t kFrontSize = 256;

  Front& front_for(PyTypeObject* type) {
    return front_[(address_of(type) >> 4 ^ address_of(type) >> 12) % kFrontSize];
  }

  NB_NOINLINE bool load(PyTypeObject* type, Front& front) {
    auto entry = all_.find(type);
    if (entry == all_.end()) return false;
    front = {type, entry->second};
    return true;
  }

  nb::ft_mutex mutex_;
  Front front_[kFrontSize] = {};
  std::unordered_map<PyTypeObject*, TypeInfo> all_;
};

TypeTable& known_types = *new TypeTable;  // It outlives static destructors, as types do.

// `address` is the dead type's. The weak reference owned itself until now.
PyObject* forget_type(PyObject* address, PyObject* weak) {
  known_types.erase(static_cast<PyTypeObject*>(PyLong_AsVoidPtr(address)));
  Py_DECREF(weak);
  Py_RETURN_NONE;
}

NB_NOINLINE TypeInfo learn(PyObject* value) {
  static PyMethodDef forget = {"forget_type", forget_type, METH_O, nullptr};
  nb::object cls = nb::borrow(nb::handle(value).type());
  auto* type = reinterpret_cast<PyTypeObject*>(cls.ptr());
  TypeInfo info{static_cast<TypeCategory>(
                    nb::cast<int>(callbacks.call("category_of", nb::handle(value)).attr("value"))),
                nullptr};
  nb::object callback = checked(PyCFunction_New(&forget, checked(PyLong_FromVoidPtr(type)).ptr()));
  nb::object weak = checked(PyWeakref_NewRef(cls.ptr(), callback.ptr()));
  if (known_types.add(type, info)) weak.release();
  return info;
}

bool is_traced(TypeCategory category) {
  return category == TypeCategory::kArray || category == TypeCategory::kNumpyScalar ||
         category == TypeCategory::kNode;
}

inline bool has_traced_type(PyObject* value) {
  if (PyFloat_CheckExact(value)) return true;
  if (PyUnicode_CheckExact(value) || PyLong_CheckExact(value)) return false;
  TypeInfo info;
  return known_types.find(Py_TYPE(value), info) && is_traced(info.category);
}

// Whether a dict's key is certainly no part of a model, and holds none.
bool is_plain_key(PyObject* key) {
  if (PyUnicode_CheckExact(key) || PyLong_CheckExact(key) || PyFloat_CheckExact(key)) return true;
  if (PyTuple_CheckExact(key)) {
    PyObject** items = PySequence_Fast_ITEMS(key);
    return std::all_of(items, items + PyTuple_GET_SIZE(key), [](PyObject* item) {
      return !PyTuple_CheckExact(item) && is_plain_key(item);
    });
  }
  TypeInfo info;
  return known_types.find(Py_TYPE(key), info) && info.category != TypeCategory::kUncacheable &&
         info.category != TypeCategory::kNode;
}

unsigned scan_in_python(PyObject* value, int depth) {
  return nb::cast<unsigned>(callbacks.call("scan", nb::handle(value), depth));
}

// This is thrown by a scan that has taken so long that it may be going over shared containers.
struct TooLong {};

unsigned scan_nested(PyObject* value, int depth, size_t& steps) {
  PyTypeObject* type = Py_TYPE(value);
  if (type == &PyFloat_Type) return kTraced;
  if (type == &PyLong_Type) return kInt;
  if (value == Py_None) return 0;
  if (type == &PyUnicode_Type || type == &PyBool_Type) return kOther;
  if (type == &PyTuple_Type || type == &PyList_Type || type == &PyDict_Type) {
    if (depth > callbacks.max_depth) throw TooDeep();
    Refs<> keys, items;
    type == &PyDict_Type ? read_dict(value, keys, items) : read_sequence(value, items);
    if ((steps += items.size()) > kLongWalk && depth > 0) throw TooLong();
    for (PyObject* key : keys) {
      if (is_plain_key(key)) continue;
      type_info(key);  // Next time, an enum's member is known to be plain.
      return scan_in_python(value, depth);
    }
    unsigned holds = 0;
    for (PyObject* item : items) holds |= scan_nested(item, depth + 1, steps);
    return holds;
  }
  TypeCategory category = type_info(value).category;
  if (is_traced(category)) return kTraced;
  if (is_keyed_by_type(category) && !is_node_by_now(value)) return kOther;
  return scan_in_python(value, depth);
}

}  // namespace

TypeInfo type_info(PyObject* value) {
  TypeInfo info;
  return known_types.find(Py_TYPE(value), info) ? info : learn(value);
}

TypeCategory known_category(PyObject* value) {
  TypeInfo info;
  return known_types.find(Py_TYPE(value), info) ? info.category : TypeCategory::kUncacheable;
}

bool is_node_by_now(PyObject* value) {
  nb::object held = nb::borrow(value);
  return !checked(PyObject_CallOneArg(callbacks.flatten_one_level.ptr(), value)).is_none();
}

NodeClass* find_node_class(PyTypeObject* type) {
  TypeInfo info;
  return known_types.find(type, info) ? info.node_class : nullptr;
}

void set_node_class(PyTypeObject* type, NodeClass* node_class) {
  Py_INCREF(type);  // It is as permanent as its registration with JAX.
  known_types.add(type, {TypeCategory::kNode, node_class});
}

bool is_plainly_traced(PyObject* value) {
  if (!PyTuple_CheckExact(value)) return has_traced_type(value);
  PyObject** items = PySequence_Fast_ITEMS(value);
  Py_ssize_t size = PyTuple_GET_SIZE(value);
  return size > 0 && std::all_of(items, items + size, has_traced_type);
}

unsigned scan(PyObject* value, const Site& site) {
  return naming_depth_errors(site, value, [&] {
    try {
      size_t steps = 0;
      return scan_nested(value, 0, steps);
    } catch (TooLong&) {
      return scan_in_python(value, 0);  // That looks into each container only once.
    }
  });
}

}  // namespace sapwood
