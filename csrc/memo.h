// Remembers what `peek` found in a `__dict__`, for as long as that dict is not changed.
//
// Up to Python 3.12, every change to any dict gives it a version that no other dict has had
// (PEP 509). So an entry cannot go stale, whoever edits the instance and however; and what it
// borrows is alive whenever its version turns up. Later Pythons have no version, and no memo.
#pragma once

#include "nodes.h"

namespace sapwood {

#if PY_VERSION_HEX < 0x030D0000

class Memo {
 public:
  NB_INLINE bool recall(const Node* node, PyObject* dict, Peeked& out) const {
    uint64_t version = version_of(dict);
    const Entry& entry = entries_[index_of(dict)];
    if (entry.version != version || entry.node != node) return false;
    std::copy_n(entry.children, kMostChildren, out.children);
    out.child_count = entry.aux->child_count;
    out.aux = {nb::borrow(entry.aux_object), entry.aux};
    return true;
  }

  NB_INLINE void remember(const Node* node, PyObject* dict, const Peeked& found) {
    if (found.child_count > kMostChildren || !found.aux.aux->is_small) return;
    Entry& entry = entries_[index_of(dict)];
    entry.version = version_of(dict);
    entry.node = node;
    Py_XSETREF(entry.aux_object, Py_NewRef(found.aux.object.ptr()));  // frees only atoms
    entry.aux = found.aux.aux;
    for (size_t index = 0; index < found.child_count; ++index) {
      entry.children[index] = found.children[index];
    }
  }

  // For when a class's options change.
  void forget_all() {
    for (Entry& entry : entries_) entry.node = nullptr;
  }

 private:
  static constexpr size_t kMostChildren = 8, kEntries = 1024;

  struct Entry {
    uint64_t version;
    const Node* node;
    PyObject* aux_object;  // owned
    const Aux* aux;
    PyObject* children[kMostChildren];
  };

  static size_t index_of(PyObject* dict) { return (address_of(dict) >> 6) % kEntries; }

  static uint64_t version_of(PyObject* dict) {
    // Python 3.12 deprecates the field, but keeps it up.
    _Py_COMP_DIAG_PUSH;
    _Py_COMP_DIAG_IGNORE_DEPR_DECLS;
    return reinterpret_cast<PyDictObject*>(dict)->ma_version_tag;
    _Py_COMP_DIAG_POP;
  }

  Entry entries_[kEntries] = {};
};

#else

struct Memo {
  bool recall(const Node*, PyObject*, Peeked&) const { return false; }
  void remember(const Node*, PyObject*, const Peeked&) {}
  void forget_all() {}
};

#endif

inline Memo memo;

}  // namespace sapwood
