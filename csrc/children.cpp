#include "children.h"

namespace sapwood {

// The pools rely on the GIL, and revive objects behind the back of a debug build's counters.
#if defined(Py_GIL_DISABLED) || defined(Py_REF_DEBUG)

nb::object make_children(PyObject* const* items, size_t count) { return tuple_of(items, count); }
nb::object make_pair(nb::object first, nb::object second) { return nb::make_tuple(first, second); }
PyObject* const* items_of(nb::handle children) { return PySequence_Fast_ITEMS(children.ptr()); }
void init_children(nb::module_&) {}

#else

namespace {

constexpr size_t kCapacity = 8;

// An iterator that owns the items, so that it can outlive its sequence.
struct Iterator {
  PyObject base;
  size_t size, next;
  PyObject* items[kCapacity];
};

// Lends its one iterator to whoever asks for an iterator while nobody else has it.
struct Children {
  PyObject base;
  Iterator* iterator;
};

PyTypeObject *iterator_type, *children_type, *pair_type;

// Holds the one reference to each of its objects, which are empty.
class Pool {
 public:
  NB_INLINE PyObject* take() { return size_ ? items_[--size_] : nullptr; }

  // A deallocator calls this. It revives the object, if there is room.
  NB_INLINE bool give(PyObject* object) {
    if (size_ == kMost) return false;
    Py_SET_REFCNT(object, 1);
    items_[size_++] = object;
    return true;
  }

 private:
  static constexpr size_t kMost = 128;  // JAX holds one sequence for each level that it is in.
  PyObject* items_[kMost];
  size_t size_ = 0;
};

Pool children_pool, pair_pool;

Iterator* as_iterator(PyObject* self) { return reinterpret_cast<Iterator*>(self); }
Iterator*& iterator_of(PyObject* self) { return reinterpret_cast<Children*>(self)->iterator; }

void destroy(PyObject* self) {
  PyTypeObject* type = Py_TYPE(self);
  PyObject_GC_UnTrack(self);
  PyObject_GC_Del(self);
  Py_DECREF(type);
}

void iterator_dealloc(PyObject* self) {
  PyObject_GC_UnTrack(self);
  Iterator* iterator = as_iterator(self);
  while (iterator->size) Py_DECREF(iterator->items[--iterator->size]);
  destroy(self);
}

int iterator_traverse(PyObject* self, visitproc visit, void* arg) {
  Py_VISIT(Py_TYPE(self));
  Iterator* iterator = as_iterator(self);
  for (size_t index = 0; index < iterator->size; ++index) Py_VISIT(iterator->items[index]);
  return 0;
}

PyObject* iterator_next(PyObject* self) {
  Iterator* iterator = as_iterator(self);
  return iterator->next < iterator->size ? brief_reference(iterator->items[iterator->next++])
                                         : nullptr;
}

NB_NOINLINE void release_children(PyObject* self) {
  Iterator* iterator = iterator_of(self);
  if (!iterator || Py_REFCNT(&iterator->base) > 1 || !children_pool.give(self)) {
    destroy(self);
    return Py_XDECREF(reinterpret_cast<PyObject*>(iterator));
  }
  // Releasing an item can run code that takes this very object from the pool.
  PyObject* items[kCapacity];
  std::copy_n(iterator->items, kCapacity, items);
  for (size_t left = std::exchange(iterator->size, 0); left > 0; --left) Py_DECREF(items[left - 1]);
}

// Usually the instance still has every child, so that releasing them runs no code.
void children_dealloc(PyObject* self) {
  Iterator* iterator = iterator_of(self);
  if (NB_LIKELY(iterator && Py_REFCNT(&iterator->base) == 1)) {
    size_t size = iterator->size;
    while (size && Py_REFCNT(iterator->items[size - 1]) > 1) Py_DECREF(iterator->items[--size]);
    iterator->size = size;
    if (NB_LIKELY(size == 0 && children_pool.give(self))) return;
  }
  release_children(self);
}

int children_traverse(PyObject* self, visitproc visit, void* arg) {
  Py_VISIT(Py_TYPE(self));
  Py_VISIT(iterator_of(self));
  return 0;
}

PyObject* children_iter(PyObject* self) {
  Iterator* iterator = iterator_of(self);
  if (NB_UNLIKELY(Py_REFCNT(&iterator->base) > 1)) return PySeqIter_New(self);
  iterator->next = 0;
  return brief_reference(&iterator->base);
}

Py_ssize_t children_length(PyObject* self) { return iterator_of(self)->size; }

PyObject* children_item(PyObject* self, Py_ssize_t index) {
  Iterator* iterator = iterator_of(self);
  if (static_cast<size_t>(index) < iterator->size) return Py_NewRef(iterator->items[index]);
  return PyErr_Format(PyExc_IndexError, "tuple index out of range");
}

// Everything else is rare, and is left to a real tuple.
template <typename Operation>
auto as_tuple(PyObject* self, Operation operation) -> decltype(operation(self)) {
  nb::object tuple = nb::steal(PySequence_Tuple(self));
  if (tuple) return operation(tuple.ptr());
  if constexpr (std::is_pointer_v<decltype(operation(self))>) {
    return nullptr;
  } else {
    return -1;
  }
}

PyObject* children_subscript(PyObject* self, PyObject* key) {
  return as_tuple(self, [&](PyObject* tuple) { return PyObject_GetItem(tuple, key); });
}

PyObject* children_compare(PyObject* self, PyObject* other, int op) {
  return as_tuple(self, [&](PyObject* tuple) { return PyObject_RichCompare(tuple, other, op); });
}

PyObject* children_repr(PyObject* self) { return as_tuple(self, PyObject_Repr); }
Py_hash_t children_hash(PyObject* self) { return as_tuple(self, PyObject_Hash); }

PyObject* children_getattr(PyObject* self, PyObject* name) {
  bool of_tuple = PyUnicode_CompareWithASCIIString(name, "index") == 0 ||
                  PyUnicode_CompareWithASCIIString(name, "count") == 0;
  if (!of_tuple) return PyObject_GenericGetAttr(self, name);
  return as_tuple(self, [&](PyObject* tuple) { return PyObject_GetAttr(tuple, name); });
}

PyObject* children_reduce(PyObject* self, PyObject*) {
  return Py_BuildValue("O(N)", &PyTuple_Type, PySequence_Tuple(self));
}

// A pair is never tracked by the collector: JAX takes it apart at once.
void pair_dealloc(PyObject* self) {
  PyObject *first = PyTuple_GET_ITEM(self, 0), *second = PyTuple_GET_ITEM(self, 1);
  if (!pair_pool.give(self)) destroy(self);
  Py_DECREF(first);
  Py_DECREF(second);
}

template <typename Function>
PyType_Slot slot(int id, Function* function) {
  return {id, reinterpret_cast<void*>(function)};
}

PyTypeObject* make_type(const char* name, int size, unsigned flags, PyType_Slot* slots) {
  flags |= Py_TPFLAGS_DEFAULT | Py_TPFLAGS_DISALLOW_INSTANTIATION | Py_TPFLAGS_IMMUTABLETYPE;
  PyType_Spec spec = {name, size, 0, flags, slots};
  return reinterpret_cast<PyTypeObject*>(checked(PyType_FromSpec(&spec)).release().ptr());
}

NB_INLINE nb::object fill(PyObject* children, PyObject* const* items, size_t count) {
  Iterator* iterator = iterator_of(children);
  for (size_t index = 0; index < count; ++index)
    iterator->items[index] = brief_reference(items[index]);
  iterator->size = count;
  return nb::steal(children);
}

NB_NOINLINE nb::object new_children(PyObject* const* items, size_t count) {
  Refs<> held;  // Allocating can start a collection, which can run any code.
  for (size_t index = 0; index < count; ++index) held.push_back(items[index]);
  if (count > kCapacity) return tuple_of(held);
  nb::object iterator = checked(PyType_GenericAlloc(iterator_type, 0));
  nb::object children = checked(PyType_GenericAlloc(children_type, 0));
  iterator_of(children.ptr()) = as_iterator(iterator.release().ptr());
  return fill(children.release().ptr(), items, count);
}

NB_NOINLINE PyObject* new_pair() {
  PyObject* pair = checked(PyType_GenericAlloc(pair_type, 2)).release().ptr();
  PyObject_GC_UnTrack(pair);
  return pair;
}

}  // namespace

nb::object make_children(PyObject* const* items, size_t count) {
  PyObject* children = count <= kCapacity ? children_pool.take() : nullptr;
  return children ? fill(children, items, count) : new_children(items, count);
}

PyObject* const* items_of(nb::handle children) {
  PyObject* object = children.ptr();
  return PyTuple_CheckExact(object) ? PySequence_Fast_ITEMS(object) : iterator_of(object)->items;
}

nb::object make_pair(nb::object first, nb::object second) {
  PyObject* pair = pair_pool.take();
  if (!pair) pair = new_pair();
  PyTuple_SET_ITEM(pair, 0, first.release().ptr());
  PyTuple_SET_ITEM(pair, 1, second.release().ptr());
  return nb::steal(pair);
}

void init_children(nb::module_& module) {
  static PyMethodDef methods[] = {{"__reduce__", children_reduce, METH_NOARGS, nullptr}, {}};
  PyType_Slot children_slots[] = {slot(Py_tp_dealloc, children_dealloc),
                                  slot(Py_tp_traverse, children_traverse),
                                  slot(Py_tp_iter, children_iter),
                                  slot(Py_tp_repr, children_repr),
                                  slot(Py_tp_hash, children_hash),
                                  slot(Py_tp_richcompare, children_compare),
                                  slot(Py_tp_getattro, children_getattr),
                                  slot(Py_sq_length, children_length),
                                  slot(Py_sq_item, children_item),
                                  slot(Py_mp_subscript, children_subscript),
                                  {Py_tp_methods, methods},
                                  {}};
  PyType_Slot iterator_slots[] = {slot(Py_tp_dealloc, iterator_dealloc),
                                  slot(Py_tp_traverse, iterator_traverse),
                                  slot(Py_tp_iter, PyObject_SelfIter),
                                  slot(Py_tp_iternext, iterator_next),
                                  {}};
  // A tuple caches its hash from Python 3.14 on, which one that is reused must not do.
  PyType_Slot pair_slots[] = {slot(Py_tp_base, &PyTuple_Type),
                              slot(Py_tp_dealloc, pair_dealloc),
                              slot(Py_tp_hash, PyObject_HashNotImplemented),
                              slot(Py_tp_richcompare, PyTuple_Type.tp_richcompare),
                              {}};
  children_type = make_type("sapwood._native.Children", sizeof(Children),
                            Py_TPFLAGS_HAVE_GC | Py_TPFLAGS_SEQUENCE, children_slots);
  iterator_type =
      make_type("sapwood._native.Iterator", sizeof(Iterator), Py_TPFLAGS_HAVE_GC, iterator_slots);
  pair_type = make_type("sapwood._native.Pair", 0, 0, pair_slots);
  nb::handle type = reinterpret_cast<PyObject*>(children_type);
  module.attr("Children") = type;
  nb::module_::import_("collections.abc").attr("Sequence").attr("register")(type);
}

#endif

}  // namespace sapwood
