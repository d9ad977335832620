// Validation and interning of aux data.
#pragma once

#include <vector>

#include "layout.h"

namespace sapwood {

// A layout and its static values. Equal ones are one object, which JAX compares by pointer.
// Immutable once interned, so like a tuple it is traversed but never cleared.
struct Aux {
  Aux() = default;
  Aux(const Aux&) = delete;
  ~Aux();

  static int traverse(PyObject* self, visitproc visit, void* arg);
  static inline PyTypeObject* type = nullptr;

  PyObject* value(size_t index) const { return PyTuple_GET_ITEM(values.ptr(), index); }

  nb::object layout_object;
  const Layout* layout = nullptr;
  nb::object values;         // a tuple: for each attribute, a private snapshot or `policy.child`
  nb::object tokens;         // a tuple: the values in the form that is compared
  nb::object pins;           // null, or the values that are static only because they are pinned
  std::vector<bool> copied;  // empty, or which values each rebuilt instance needs its own copy of
  size_t child_count = 0;
  bool is_small = false;           // only small atoms, so a bounded cache may keep it alive
  std::vector<PyObject*> statics;  // those of `values` that are not children, borrowed
  uint32_t mask = 0;               // which of the first Atoms::kMost attributes they are

  // The intern table's links. It owns nothing: `self` says whether this Aux may still be used.
  uint64_t hash = 0;
  Aux* next = nullptr;
  nb::object self;
};

struct AuxRef {
  nb::object object;
  const Aux* aux = nullptr;
};

// `values` has a static value or `policy.child` for each attribute. `owner` is their instance.
AuxRef intern(nb::handle layout_object, const Layout& layout, PyObject* const* values,
              nb::handle owner);

// An instance's static values, borrowed, in the hope that all of them are atoms.
struct Atoms {
  static constexpr size_t kMost = 32;  // attributes, static or not

  const Layout* layout;
  uint64_t addresses;  // a digest of the layout's and the items'
  uint32_t mask;       // which attributes the items are
  size_t count;
  PyObject* items[kMost];
};

// The Aux with these values, if it exists and they are atoms. Runs no Python code.
AuxRef find_atoms(const Atoms& atoms);

// Throws unless the value could be static under Rule::kHashable.
void validate(PyObject* value, const Site& site);

// A copy that later edits cannot reach; the value itself if it holds no list, dict or set.
nb::object snapshot(PyObject* value, int depth = 0);

void init_statics();

}  // namespace sapwood
