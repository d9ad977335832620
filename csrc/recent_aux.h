// Finds aux data by the addresses of its static values, without hashing or validating them.
//
// Instances usually hold the very objects that earlier ones held: literals, functions, settings.
// An equal address is the same value for as long as that object lives and is unchanged, and each
// entry makes sure of both. It keeps nothing of a user's alive. All of this needs the GIL.
#pragma once

#include "statics.h"

namespace sapwood {

// What vouches for each of an entry's values. A value with no bit in `owned`, and no snapshots, is
// one that the Aux holds itself.
struct Guards {
  uint8_t owned = 0;           // The entry owns these, which are small atoms or tuples of them.
  uint8_t could_be_nodes = 0;  // These would be traced, if their types were registered with JAX.
  nb::object snapshots;        // Unless it is null, it has None or a weak reference for each value.
};

class RecentAux {
 public:
  static constexpr size_t kMostValues = 5;  // An entry then fills one cache line.

  // This runs no Python code if it succeeds. If it fails, what was borrowed may be gone.
  NB_INLINE AuxRef find(const StaticValues& values, bool& may_have_run_code) {
    const Entry& entry = entry_for(values);
    if (entry.count != values.count || !entry.weak_aux) return {};
    for (size_t index = 0; index < values.count; ++index) {
      if (entry.values[index] != values.items[index]) return {};
    }
    PyObject* object = target_of(entry.weak_aux);
    if (!object) return {};
    const Aux* aux = entry.aux(object);
    if (aux->layout != values.layout || aux->mask != values.mask) return {};
    if (NB_UNLIKELY(entry.is_guarded) && !guards_hold(entry)) {
      may_have_run_code = true;
      return {};
    }
    return {nb::borrow(object), aux};
  }

  // This gives false if some value cannot be vouched for. Call it before the values are interned,
  // so that an edit that is made meanwhile spoils the entry.
  static bool make_guards(const StaticValues& values, Guards& guards);

  // Neither this nor what it releases runs Python code.
  void remember(const StaticValues& values, Guards guards, const Aux& aux);

 private:
  static constexpr int kIndexBits = 10;

  struct alignas(64) Entry {
    static const Aux* aux(PyObject* object) { return nb::inst_ptr<Aux>(object); }

    PyObject* weak_aux;
    PyObject* snapshots;
    uint8_t count, owned, could_be_nodes;
    bool is_guarded;
    PyObject* values[kMostValues];
  };

  static bool guards_hold(const Entry& entry);

  NB_INLINE Entry& entry_for(const StaticValues& values) {
    return entries_[(values.addresses * 0x9E3779B97F4A7C15u) >> (64 - kIndexBits)];
  }

  Entry entries_[1 << kIndexBits] = {};
};

}  // namespace sapwood
