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
  ScalarBuffer(nb::handle description, size_t leaf_count);

  // The result is null if a leaf is no host scalar of a fitting type, or an int overflows.
  // A plan for `jit` has checked the types already.
  nb::object fill(PyObject* const* leaves, bool is_for_jit) const;

 private:
  struct Route {
    size_t leaf, offset;
  };
  using Writer = bool (*)(const std::vector<Route>&, PyObject* const*, void*);

  template <typename T>
  static bool write_all(const std::vector<Route>& routes, PyObject* const* leaves, void* memory);

  nb::object dtype_, size_, padded_size_;
  Py_ssize_t count_;
  std::vector<Route> routes_;
  Writer write_;
};

}  // namespace sapwood
