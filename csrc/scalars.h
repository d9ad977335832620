// Copies host scalars into a new NumPy vector, for a plan.
//
// The routes and the conversion are chosen once, when the plan is made, so a call only runs a loop.
#pragma once

#include <vector>

#include "refs.h"

namespace sapwood {

// `sapwood._backend.interface.Buffer`, unboxed.
class ScalarBuffer {
 public:
  // A plan for `jit` checks the leaves' types itself, and its vectors are aligned for JAX.
  ScalarBuffer(nb::handle description, size_t leaf_count, bool is_for_jit);

  // The result is null if a leaf is no host scalar of a fitting type, or an int overflows.
  nb::object fill(PyObject* const* leaves) const;

 private:
  struct Route {
    size_t leaf, offset;
  };
  using Writer = bool (*)(const std::vector<Route>&, PyObject* const*, void*);

  template <typename T>
  static bool write_all(const std::vector<Route>& routes, PyObject* const* leaves, void* memory);

  nb::object dtype_;
  size_t size_;
  bool is_for_jit_;
  nb::object padded_size_;  // It is boxed once, since each call passes it to NumPy.
  std::vector<Route> routes_;
  Writer write_;
};

}  // namespace sapwood
