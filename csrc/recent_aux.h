// Finds aux data by the addresses of its static values, without reading them.
//
// Instances usually hold the very objects that earlier ones held: literals and small ints. An entry
// owns its values, so an equal address is the same value. This needs the GIL.
#pragma once

#include "statics.h"

namespace sapwood {

class RecentAux {
 public:
  NB_INLINE AuxRef find(const Atoms& atoms) {
    const Entry& entry = entry_for(atoms);
    if (entry.layout != atoms.layout || entry.mask != atoms.mask) return {};
    for (size_t index = 0; index < atoms.count; ++index) {
      if (entry.atoms[index] != atoms.items[index]) return {};
    }
    return {nb::borrow(entry.aux), nb::inst_ptr<Aux>(entry.aux)};
  }

  // Returns the Aux that lost its place, since releasing that can run Python code.
  [[nodiscard]] nb::object remember(const Atoms& atoms, const AuxRef& interned) {
    if (atoms.count > kMostAtoms || !interned.aux->is_small) return {};
    Entry& entry = entry_for(atoms);
    Entry old = entry;
    entry = {atoms.layout,
             atoms.mask,
             static_cast<uint32_t>(atoms.count),
             interned.object.inc_ref().ptr(),
             {}};
    for (size_t index = 0; index < atoms.count; ++index) {
      entry.atoms[index] = Py_NewRef(atoms.items[index]);
    }
    for (size_t index = 0; index < old.count; ++index) Py_DECREF(old.atoms[index]);
    return nb::steal(old.aux);
  }

 private:
  static constexpr size_t kMostAtoms = 5;  // An entry then fills one cache line.
  static constexpr int kIndexBits = 10;

  struct alignas(64) Entry {
    const Layout* layout;  // `aux` keeps it alive.
    uint32_t mask, count;
    PyObject* aux;
    PyObject* atoms[kMostAtoms];
  };

  NB_INLINE Entry& entry_for(const Atoms& atoms) {
    return entries_[mix(0, atoms.addresses) >> (64 - kIndexBits)];
  }

  Entry entries_[1 << kIndexBits] = {};
};

}  // namespace sapwood
