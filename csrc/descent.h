// Says when a flatten should look for a cycle, which JAX's walk would not survive.
//
// The looking is done by `sapwood._rules.descent`, for both backends. It is slow, so the core asks
// for it only once JAX has gone deeper into the C stack than any ordinary model takes it.
#pragma once

#include "refs.h"

namespace sapwood {

#ifdef Py_GIL_DISABLED
thread_local
#endif
    inline int flattens_until_sample = 1;

// Measures the stack, and sets `flattens_until_sample` again.
bool is_deep_in_stack();

// This costs most flattens one decrement.
NB_INLINE bool is_time_to_watch() {
  return NB_UNLIKELY(--flattens_until_sample <= 0) && is_deep_in_stack();
}

}  // namespace sapwood
