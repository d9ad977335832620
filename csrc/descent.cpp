#include "descent.h"

#include "callbacks.h"

#ifdef _MSC_VER
#include <intrin.h>
#define SAPWOOD_STACK_POSITION() _AddressOfReturnAddress()
#else
#define SAPWOOD_STACK_POSITION() __builtin_frame_address(0)
#endif

namespace sapwood {
namespace {

// JAX never says that it has left a node, but it recurses on the C stack: the earlier calls made
// from higher up are this one's ancestors, plus a few strays from finished walks. The trail only
// raises suspicion, and its objects may be dead; Python confirms on the real tree.
struct Trail {
  static constexpr size_t kCapacity = 1024;
  struct Visit {
    uintptr_t stack;
    const PyObject* obj;
  };
  size_t depth;
  Visit visits[kCapacity];
};

#ifdef Py_GIL_DISABLED
thread_local
#endif
    Trail trail;  // Under the GIL it is shared, since a switch of threads only adds strays.

constexpr size_t kLookForRepeatsFrom = 8;
constexpr size_t kSuspectRepeats = 3;
constexpr size_t kCheckRoomFrom = 24;

NB_NOINLINE void inspect(const Trail& so_far, PyObject* obj) {
  size_t depth = so_far.depth;
  size_t repeats = std::count_if(so_far.visits, so_far.visits + depth,
                                 [&](const Trail::Visit& visit) { return visit.obj == obj; });
  if (repeats >= kSuspectRepeats) callbacks.call("check_cycle", nb::handle(obj));
  if (depth >= kCheckRoomFrom) callbacks.call("check_room", nb::handle(obj));
}

}  // namespace

void watch_descent(PyObject* obj) {
  uintptr_t stack = address_of(SAPWOOD_STACK_POSITION());
  Trail& mine = trail;
  size_t depth = mine.depth;
  while (depth > 0 && mine.visits[depth - 1].stack <= stack) --depth;
  if (depth < Trail::kCapacity) mine.visits[depth++] = {stack, obj};
  mine.depth = depth;
  if (NB_UNLIKELY(depth >= kLookForRepeatsFrom)) inspect(mine, obj);
}

}  // namespace sapwood
