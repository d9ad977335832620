// Says when a flatten should look for a cycle, which JAX's walk would not survive.
//
// The looking is done by `sapwood._rules.limits`, for both backends. It is slow, so the core asks
// for it only once JAX has gone deeper into the C stack than any ordinary model takes it.
#pragma once

#include "refs.h"

namespace sapwood {

#ifdef Py_GIL_DISABLED
thread_local
#endif
    inline int flattens_until_sample = 1;

void init_descent();

// Measures the stack, and sets `flattens_until_sample` again.
bool is_deep_in_stack();

// This costs most flattens one decrement.
NB_INLINE bool is_time_to_watch() {
  return NB_UNLIKELY(--flattens_until_sample <= 0) && is_deep_in_stack();
}

// Before Python 3.14, JAX's walk takes a unit of the thread's recursion budget for each level, and
// does not return the units when an exception passes through it. So a flatten that fails first
// brings the budget back to what it was at import. That target is absolute, so repeated errors can
// neither drain the budget nor inflate it without end.
void restore_recursion_budget() noexcept;

}  // namespace sapwood
