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

  // Returns whether the type is new here. Only a reader replaces an earlier entry.
  bool add(PyTypeObject* type, TypeInfo info) {
    nb::ft_lock_guard lock(mutex_);
    auto [entry, is_new] = all_.emplace(type, info);
    if (info.reader) entry->second = info;
    front_for(type).type = nullptr;
    return is_new;
  }

  void erase(PyTypeObject* type) {
    nb::ft_lock_guard lock(mutex_);
    all_.erase(type);
    front_for(type).type = nullptr;
  }

 private:
  struct Front {
    PyTypeObject* type;
    TypeInfo info;
  };
  static constexpr size_t kFrontSize = 256;

  Front& front_for(PyTypeObject* type) { return front_[mix(0, address_of(type)) % kFrontSize]; }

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

TypeTable& table = *new TypeTable;  // outlives static destructors, as types do

// `address` is the dead type's. The weak reference owned itself until now.
PyObject* forget_type(PyObject* address, PyObject* weak) {
  table.erase(static_cast<PyTypeObject*>(PyLong_AsVoidPtr(address)));
  Py_DECREF(weak);
  Py_RETURN_NONE;
}

NB_NOINLINE TypeInfo learn(PyObject* value) {
  static PyMethodDef forget = {"forget_type", forget_type, METH_O, nullptr};
  nb::object cls = nb::borrow(nb::handle(value).type());
  auto* type = reinterpret_cast<PyTypeObject*>(cls.ptr());
  TypeInfo info{static_cast<Kind>(nb::cast<int>(policy.call("kind_of", nb::handle(value)))),
                nullptr};
  nb::object callback = checked(PyCFunction_New(&forget, checked(PyLong_FromVoidPtr(type)).ptr()));
  nb::object weak = checked(PyWeakref_NewRef(cls.ptr(), callback.ptr()));
  if (table.add(type, info)) weak.release();
  return info;
}

bool is_traced(Kind kind) {
  return kind == Kind::kArray || kind == Kind::kNumber || kind == Kind::kNode;
}

inline bool has_traced_type(PyObject* value) {
  if (PyFloat_CheckExact(value)) return true;
  if (PyUnicode_CheckExact(value) || PyLong_CheckExact(value)) return false;
  TypeInfo info;
  return table.find(Py_TYPE(value), info) && is_traced(info.kind);
}

unsigned scan_nested(PyObject* value, bool register_new, int depth) {
  PyTypeObject* type = Py_TYPE(value);
  if (type == &PyFloat_Type) return kTraced;
  if (type == &PyLong_Type) return kInt;
  if (value == Py_None) return 0;
  if (type == &PyUnicode_Type || type == &PyBool_Type) return kOther;
  if (type == &PyTuple_Type || type == &PyList_Type || type == &PyDict_Type) {
    if (depth > policy.max_depth) throw TooDeep();
    Borrowed keys;
    Refs<> items;
    type == &PyDict_Type ? read_dict(value, keys, items) : read_sequence(value, items);
    unsigned found = 0;
    for (PyObject* item : items) found |= scan_nested(item, register_new, depth + 1);
    return found;
  }
  Kind kind = type_info(value).kind;
  if (kind != Kind::kAsk) return is_traced(kind) ? kTraced : kOther;
  return nb::cast<unsigned>(policy.call("scan", nb::handle(value), register_new, depth));
}

}  // namespace

TypeInfo type_info(PyObject* value) {
  TypeInfo info;
  return table.find(Py_TYPE(value), info) ? info : learn(value);
}

Reader* find_reader(PyTypeObject* type) {
  TypeInfo info;
  return table.find(type, info) ? info.reader : nullptr;
}

void set_reader(PyTypeObject* type, Reader* reader) {
  Py_INCREF(type);  // as permanent as its registration with JAX
  table.add(type, {Kind::kNode, reader});
}

bool is_plainly_traced(PyObject* value) {
  if (!PyTuple_CheckExact(value)) return has_traced_type(value);
  PyObject** items = PySequence_Fast_ITEMS(value);
  Py_ssize_t size = PyTuple_GET_SIZE(value);
  return size > 0 && std::all_of(items, items + size, has_traced_type);
}

unsigned scan(PyObject* value, bool register_new, const Site& site) {
  return naming_depth_errors(site, value, [&] { return scan_nested(value, register_new, 0); });
}

}  // namespace sapwood
