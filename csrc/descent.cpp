#include "descent.h"

#ifdef _MSC_VER
#include <intrin.h>
#define SAPWOOD_STACK_POSITION() _AddressOfReturnAddress()
#else
#define SAPWOOD_STACK_POSITION() __builtin_frame_address(0)
#endif

namespace sapwood {
namespace {

constexpr uintptr_t kDeepBytes = 64 * 1024;  // JAX takes this much for about 150 levels.

struct Samples {
  uintptr_t top = 0;  // This is the highest place in the stack at which the thread has flattened.
  uint64_t random = 0;
};

thread_local Samples samples;

// Only differences between these numbers count. They do not change with `sys.setrecursionlimit`.
int recursion_budget() {
#if PY_VERSION_HEX < 0x030C0000
  return PyThreadState_Get()->recursion_remaining - PyThreadState_Get()->recursion_limit;
#elif PY_VERSION_HEX < 0x030E0000
  return PyThreadState_Get()->c_recursion_remaining;
#else
  return 0;
#endif
}

int budget_at_import = 0;

}  // namespace

NB_NOINLINE bool is_deep_in_stack() {
  Samples& mine = samples;
  uintptr_t position = address_of(SAPWOOD_STACK_POSITION());
  mine.top = std::max(mine.top, position);
  bool is_deep = mine.top - position > kDeepBytes;
  // Deep down the gaps are irregular, so that no cycle can keep step with them.
  mine.random = mix(mine.random, 1);
  flattens_until_sample = is_deep ? 1 + static_cast<int>(mine.random >> 60) : 32;
  return is_deep;
}

void init_descent() { budget_at_import = recursion_budget(); }

NB_NOINLINE void restore_recursion_budget() noexcept {
  for (int lost = budget_at_import - recursion_budget(); lost > 0; --lost) Py_LeaveRecursiveCall();
}

}  // namespace sapwood
