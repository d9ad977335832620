// One walk that checks a tree against a known structure, and collects its leaves on the way.
//
// `jit`, `Parameters` and `stack` use a plan in the place of JAX's flatten and a treedef
// comparison. `sapwood._backend.interface.Plan` has the contract.
#pragma once

#include <optional>
#include <vector>

#include "scalars.h"

namespace sapwood {

class Outline;

// It is immutable, so like a tuple it is traversed but never cleared.
class Plan {
 public:
  Plan(nb::handle tree, std::optional<bool> x64, nb::handle buffers, nb::handle passed,
       nb::object treedef, nb::object payload);

  static int traverse(PyObject* self, visitproc visit, void* arg);

  uint64_t key() const { return key_; }
  nb::object leaves(nb::handle tree) const;
  nb::object gather(nb::handle tree) const;
  nb::object rebuild(nb::list leaves) const;

  static nb::object dispatch(nb::dict plans, nb::handle tree);

 private:
  bool matches(const Outline& outline) const;
  bool can_serve_now() const;
  bool route(const Outline& outline, Refs<128>& flat) const;
  nb::object gathered(const Outline& outline) const;
  static nb::object find(nb::handle plans, const Outline& outline);
  friend class Caller;

  std::optional<bool> x64_;
  uint64_t key_;
  std::vector<uintptr_t> codes_;
  nb::object compared_, held_;  // These tuples are copied from the Outline.
  size_t leaf_count_;
  bool has_foreign_nodes_;
  std::vector<ScalarBuffer> buffers_;
  std::vector<size_t> passed_;
  nb::object treedef_, payload_;
};

// The base class of `sapwood.jit`'s result, so that a call with a known plan has no Python frame.
class Caller {
 public:
  Caller(nb::object plans, nb::object by_shape);

  static PyObject* call(PyObject* self, PyObject* args, PyObject* kwargs);
  static int traverse(PyObject* self, visitproc visit, void* arg);

 private:
  bool take_statics(nb::object& args, nb::object& kwargs, Refs<128>& taken) const;
  nb::object call_planned(nb::object args, nb::object kwargs) const;

  nb::object plans_;     // It is a dict, or None if no call can take the short way.
  nb::object by_shape_;  // It is a dict, or None if no argument is ever static.
};

}  // namespace sapwood
