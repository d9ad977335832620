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

  // Only with kSpoilt may Python code have run, and then whatever was borrowed may be gone.
  enum Outcome { kFound, kAbsent, kSpoilt };

  NB_INLINE Outcome find(const StaticValues& values, AuxRef& found) {
    const Entry& entry = entry_for(values);
    if (entry.mask != values.mask || !entry.aux) return kAbsent;
    for (size_t index = 0; index < entry.count; ++index) {
      if (entry.values[index] != values.items[index]) return kAbsent;
    }
    PyObject* object = entry.aux;
    if (NB_UNLIKELY(entry.is_weak) && !(object = target_of(object))) return kAbsent;
    const Aux* aux = Aux::in(object);
    if (aux->layout != values.layout) return kAbsent;
    if (NB_UNLIKELY(entry.snapshots || entry.could_be_nodes) && !guards_hold(entry)) return kSpoilt;
    found = {nb::steal(brief_reference(object)), aux};
    return kFound;
  }

  // This gives false if some value cannot be vouched for. Call it before the values are interned,
  // so that an edit that is made meanwhile spoils the entry.
  static bool make_guards(const StaticValues& values, Guards& guards);

  // Returns the Aux that lost its place, since releasing that can run Python code.
  [[nodiscard]] nb::object remember(const StaticValues& values, Guards guards,
                                    const AuxRef& interned);

 private:
  static constexpr int kIndexBits = 10;

  struct alignas(64) Entry {
    PyObject* aux;  // Unless the Aux is small, this is only a weak reference to it.
    PyObject* snapshots;
    uint32_t mask;
    uint8_t count, owned, could_be_nodes;
    bool is_weak;
    PyObject* values[kMostValues];
  };

  static bool guards_hold(const Entry& entry);

  NB_INLINE Entry& entry_for(const StaticValues& values) {
    return entries_[(values.addresses * 0x9E3779B97F4A7C15u) >> (64 - kIndexBits)];
  }

  Entry entries_[1 << kIndexBits] = {};
};

}  // namespace sapwood
