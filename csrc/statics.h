// Validates static values, and interns aux data.
//
// JAX compares aux data on every compiled call. Equal ones are made one object here, so that it
// only compares addresses. `tokens.h` says when two sets of static values are equal.
#pragma once

#include <vector>

#include "layout.h"

namespace sapwood {

// A layout and its static values. Equal ones are one object, which JAX compares by pointer.
// It is immutable once interned, so like a tuple it is traversed but never cleared.
struct Aux {
  Aux() = default;
  Aux(const Aux&) = delete;
  ~Aux();

  static int traverse(PyObject* self, visitproc visit, void* arg);
  static inline PyTypeObject* type = nullptr;

  // This is `nb::inst_ptr`, without the call. It needs the GIL.
  static const Aux* in(PyObject* object) {
    return reinterpret_cast<Aux*>(address_of(object) + offset);
  }
  static inline uintptr_t offset = 0;  // It is the same in every instance.

  PyObject* value(size_t index) const { return PyTuple_GET_ITEM(values.ptr(), index); }

  // What a search reads comes first, so that it lies beside the reference count.
  const Layout* layout = nullptr;
  uint32_t mask = 0;       // It says which of the first StaticValues::kMost attributes are static.
  bool is_small = false;   // It holds so little that a cache may keep it alive.
  bool is_simple = false;  // A rebuild has nothing to copy or pin, and no hook to call.
  // These three are the intern table's links. The table owns nothing: `self` says whether this Aux
  // may still be used.
  uint64_t hash = 0;
  Aux* next = nullptr;
  nb::object self;
  SmallVector<PyObject*, 4> statics;  // These are the static ones among `values`, borrowed.

  nb::object layout_object;
  nb::object values;  // This tuple has a private copy of each value, or `callbacks.child`.
  nb::object tokens;  // This tuple has the values in the form that is compared.
  nb::object pins;    // These values are static only because they are pinned. It may be null.
  std::vector<bool> copied;  // Each rebuild needs its own copy of these. It is empty for none.
  size_t child_count = 0;
};

struct AuxRef {
  nb::object object;
  const Aux* aux = nullptr;
};

// `values` has a static value or `callbacks.child` for each attribute. `owner` is their instance.
AuxRef intern(nb::handle layout_object, const Layout& layout, PyObject* const* values,
              nb::handle owner);

// An instance's static values, borrowed.
struct StaticValues {
  static constexpr size_t kMost = 32;  // This counts attributes, static or not.

  explicit StaticValues(const Layout& of) : layout(&of), addresses(address_of(&of)) {}

  NB_INLINE void add(PyObject* value) {
    items[count++] = value;
    addresses = addresses * 3 + address_of(value);
  }

  const Layout* layout;
  uint64_t addresses;  // This is a digest of the layout's address and the items'.
  uint32_t mask = 0;   // It says which attributes the items are.
  size_t count = 0;
  PyObject* items[kMost];
};

// The Aux with these values, if it exists and they are atoms. This runs no Python code.
AuxRef find_atoms(const StaticValues& atoms);

// The target of a weak reference, borrowed. It is null once the target is dying, or the collector
// has known it to be garbage. This needs the GIL. The public call differs between versions.
NB_INLINE PyObject* target_of(PyObject* weak) {
  PyObject* object = reinterpret_cast<PyWeakReference*>(weak)->wr_object;
  return object != Py_None && Py_REFCNT(object) > 0 ? object : nullptr;
}

// Throws unless the value could be static under Role::kStaticField.
void validate(PyObject* value, const Site& site);

// A copy that later edits cannot reach, or the value itself if it holds no list, dict or set.
nb::object snapshot(PyObject* value, int depth = 0);

void init_statics();

}  // namespace sapwood
