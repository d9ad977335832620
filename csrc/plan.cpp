#include "plan.h"

#include "boundary.h"
#include "flatten.h"
#include "types.h"
#include "unflatten.h"

namespace sapwood {
namespace {

// The low bits of a code. The rest is an address or a number of children.
enum Tag : uintptr_t { kAux, kLeaf, kNone, kTuple, kList, kDict, kForeign, kTagMask = 7 };
constexpr int kTagBits = 3;

}  // namespace

// A tree's structure in preorder, and its leaves in JAX's order.
class Outline {
 public:
  SmallVector<uintptr_t, 256> codes;
  Refs<> compared;  // Dict keys and other libraries' aux data are compared with ==.
  Refs<64> held;    // These keep alive what `codes` points to.
  Refs<128> leaves;
  bool has_foreign_nodes = false;

  // This gives false if the tree is cyclic or too deep. Python then finds out which.
  bool read(PyObject* tree, bool typed) {
    typed_ = typed;
    unchecked_[0] = tree;
    return within_depth([&] { walk(tree, 0); });
  }

  // Reads the tree `(args, kwargs)` without making it. `kwargs` may be null.
  bool read_call(PyObject* args, PyObject* kwargs) {
    typed_ = true;
    unchecked_[0] = args;
    unchecked_[1] = kwargs;
    return within_depth([&] {
      add(2 << kTagBits | kTuple);
      walk_sequence(args, 1);
      kwargs ? walk_dict(kwargs, 1) : add(kDict);
    });
  }

  // Only a lookup among many plans needs this. It fits in a one-digit Python int.
  uint64_t key() const {
    uint64_t digest = 0;
    for (uintptr_t code : codes) digest = digest * 33 + code;
    return mix(0, digest) >> 34;
  }

 private:
  template <typename Walk>
  static bool within_depth(Walk walk) {
    try {
      walk();
    } catch (TooDeep&) {
      return false;
    }
    return true;
  }

  NB_INLINE void add(uintptr_t code) { codes.push_back(code); }

  NB_INLINE void add_leaf(PyObject* leaf, bool is_host_scalar) {
    // The types of host scalars are static or belong to NumPy, so they need no holding.
    add(kLeaf | (typed_ && is_host_scalar ? address_of(Py_TYPE(leaf)) : 0));
    leaves.push_back(leaf);
  }

  NB_INLINE void walk(PyObject* value, int depth) {
    PyFloat_CheckExact(value) ? add_leaf(value, true) : walk_other(value, depth);
  }

  template <typename Items>
  NB_INLINE void walk_all(const Items& items, int depth) {
    if (depth > callbacks.max_depth + 1) throw TooDeep();  // Arguments are two levels down.
    if (NB_UNLIKELY(codes.size() > kLongWalk)) check_tree();
    for (PyObject* item : items) walk(item, depth + 1);
  }

  NB_NOINLINE void check_tree() {
    for (nb::handle& root : unchecked_) {
      if (root) callbacks.call("check_tree", std::exchange(root, {}));
    }
  }

  NB_NOINLINE void walk_other(PyObject* value, int depth) {
    PyTypeObject* type = Py_TYPE(value);
    if (type == &PyTuple_Type || type == &PyList_Type) return walk_sequence(value, depth);
    if (type == &PyDict_Type) return walk_dict(value, depth);
    if (value == Py_None) return add(kNone);
    if (type == &PyLong_Type || type == &PyBool_Type || type == &PyComplex_Type) {
      return add_leaf(value, true);
    }
    TypeInfo info = type_info(value);
    if (info.node_class) return walk_node(*info.node_class, value, depth);
    if (info.category == TypeCategory::kArray) return add_leaf(value, false);
    if (info.category == TypeCategory::kNumpyScalar) return add_leaf(value, true);
    walk_foreign(value, depth);  // JAX is asked each time, since it may learn of a type later.
  }

  SAPWOOD_INLINES_CALLS NB_NOINLINE void walk_node(NodeClass& node_class, PyObject* obj,
                                                   int depth) {
    FastFlattened flat;
    if (!try_flatten_fast(node_class, obj, flat)) {
      return walk_node_in_full(node_class, obj, flat.missed, depth);
    }
    Refs<> children;
    for (size_t index = 0; index < flat.child_count; ++index)
      children.push_back(flat.children[index]);
    add_aux(flat.aux);
    walk_all(children, depth);
  }

  NB_NOINLINE void walk_node_in_full(NodeClass& node_class, PyObject* obj, uint64_t missed,
                                     int depth) {
    Flattened flat;
    flatten(node_class, obj, missed, flat);
    add_aux(flat.aux);
    walk_all(flat.children, depth);
  }

  NB_INLINE void add_aux(const AuxRef& aux) {
    add(address_of(aux.aux));
    held.push_back(aux.object.ptr());
  }

  NB_NOINLINE void walk_sequence(PyObject* sequence, int depth) {
    Refs<> items;
    read_sequence(sequence, items);
    add(items.size() << kTagBits | (PyTuple_CheckExact(sequence) ? kTuple : kList));
    walk_all(items, depth);
  }

  NB_NOINLINE void walk_dict(PyObject* dict, int depth) {
    Refs<> items;
    if (PyDict_GET_SIZE(dict) > 0) {
      // JAX does the sorting. Two ways of sorting differ on keys that are only partly ordered.
      nb::object flat = checked(PyObject_CallOneArg(callbacks.flatten_one_level.ptr(), dict));
      for (nb::handle item : flat[0]) items.push_back(item.ptr());
      for (nb::handle key : flat[1]) compared.push_back(key.ptr());
    }
    add(items.size() << kTagBits | kDict);
    walk_all(items, depth);
  }

  NB_NOINLINE void walk_foreign(PyObject* value, int depth) {
    nb::object flat = callbacks.flatten_one_level(nb::handle(value));
    if (flat.is_none()) return add_leaf(value, false);
    Refs<> items;
    for (nb::handle child : flat[0]) items.push_back(child.ptr());
    has_foreign_nodes = true;
    add(items.size() << kTagBits | kForeign);
    add(address_of(Py_TYPE(value)));
    held.push_back(nb::handle(value).type().ptr());
    compared.push_back(nb::object(flat[1]).ptr());
    walk_all(items, depth);
  }

  bool typed_ = false;
  nb::handle unchecked_[2];  // These are the roots, until Python has seen to their size.
};

namespace {

// Reads an outline that has no foreign nodes back into a tree.
struct Builder {
  const uintptr_t* code;
  PyObject* const* key;
  PyObject* const* leaf;

  NB_INLINE void build_all(size_t count, Refs<>& items) {
    while (count--) {
      if ((*code & kTagMask) == kLeaf) {
        ++code;
        items.push_back(*leaf++);
      } else {
        items.push_back(build_node().ptr());
      }
    }
  }

  nb::object build_node() {
    uintptr_t word = *code++;
    size_t count = word >> kTagBits;
    Refs<> items;
    switch (word & kTagMask) {
      case kAux: {
        const Aux& aux = *reinterpret_cast<const Aux*>(word);
        build_all(aux.child_count, items);
        return unflatten(aux, items.begin());
      }
      case kTuple:
        build_all(count, items);
        return tuple_of(items);
      case kList:
        build_all(count, items);
        return checked(PySequence_List(tuple_of(items).ptr()));
      case kDict: {
        PyObject* const* keys = std::exchange(key, key + count);
        build_all(count, items);
        nb::dict dict;
        for (PyObject* item : items) checked(PyDict_SetItem(dict.ptr(), *keys++, item));
        return dict;
      }
      default:
        return nb::none();
    }
  }
};

}  // namespace

Plan::Plan(nb::handle tree, std::optional<bool> x64, nb::handle buffers, nb::handle passed,
           nb::object treedef, nb::object payload)
    : x64_(x64), treedef_(treedef), payload_(payload) {
  Outline outline;
  if (!outline.read(tree.ptr(), x64.has_value()))
    throw nb::value_error("sapwood: internal error: too deep");
  key_ = outline.key();
  codes_.assign(outline.codes.begin(), outline.codes.end());
  compared_ = tuple_of(outline.compared);
  held_ = tuple_of(outline.held);
  leaf_count_ = outline.leaves.size();
  has_foreign_nodes_ = outline.has_foreign_nodes;
  for (nb::handle buffer : buffers) buffers_.emplace_back(buffer, leaf_count_, x64.has_value());
  for (nb::handle index : passed) {
    passed_.push_back(nb::cast<size_t>(index));
    if (passed_.back() >= leaf_count_)
      throw nb::index_error("sapwood: internal error: no such leaf");
  }
}

int Plan::traverse(PyObject* self, visitproc visit, void* arg) {
  Py_VISIT(Py_TYPE(self));
  if (!nb::inst_ready(self)) return 0;
  Plan* plan = nb::inst_ptr<Plan>(self);
  Py_VISIT(plan->compared_.ptr());
  Py_VISIT(plan->held_.ptr());
  Py_VISIT(plan->treedef_.ptr());
  Py_VISIT(plan->payload_.ptr());
  return 0;
}

bool Plan::matches(const Outline& outline) const {
  if (!std::equal(codes_.begin(), codes_.end(), outline.codes.begin(), outline.codes.end())) {
    return false;
  }
  PyObject* const* mine =
      PySequence_Fast_ITEMS(compared_.ptr());  // The codes agree, so the counts do.
  for (PyObject* theirs : outline.compared) {
    if (!checked(PyObject_RichCompareBool(*mine++, theirs, Py_EQ))) return false;
  }
  return true;
}

bool Plan::can_serve_now() const {
  auto is_on = [](nb::handle flag) {
    return checked(PyObject_IsTrue(nb::object(flag.attr("value")).ptr())) != 0;
  };
  PyObject** debugging = PySequence_Fast_ITEMS(callbacks.debugging.ptr());
  return std::none_of(debugging, debugging + PyTuple_GET_SIZE(callbacks.debugging.ptr()), is_on) &&
         (buffers_.empty() || x64_ == is_on(callbacks.x64));
}

bool Plan::route(const Outline& outline, Refs<128>& flat) const {
  for (const ScalarBuffer& buffer : buffers_) {
    nb::object vector = buffer.fill(outline.leaves.begin());
    if (!vector) return false;
    flat.push_back(vector.ptr());
  }
  for (size_t index : passed_) flat.push_back(outline.leaves[index]);
  return true;
}

nb::object Plan::gathered(const Outline& outline) const {
  Refs<128> flat;
  return route(outline, flat) ? tuple_of(flat) : nb::none();
}

nb::object Plan::leaves(nb::handle tree) const {
  Outline outline;
  if (!outline.read(tree.ptr(), x64_.has_value()) || !matches(outline)) return nb::none();
  return checked(PySequence_List(tuple_of(outline.leaves).ptr()));
}

nb::object Plan::gather(nb::handle tree) const {
  Outline outline;
  if (!outline.read(tree.ptr(), x64_.has_value()) || !matches(outline)) return nb::none();
  return gathered(outline);
}

nb::object Plan::rebuild(nb::list leaves) const {
  Refs<128> items;
  read_sequence(leaves.ptr(), items);
  if (has_foreign_nodes_ || items.size() != leaf_count_) return treedef_.attr("unflatten")(leaves);
  Refs<> root;
  Builder{codes_.data(), PySequence_Fast_ITEMS(compared_.ptr()), items.begin()}.build_all(1, root);
  return nb::borrow(root[0]);
}

nb::object Plan::find(nb::handle plans, const Outline& outline) {
  nb::object rivals = find_in_dict(plans, nb::int_(outline.key()));
  if (!rivals) return {};
  for (nb::handle rival : nb::cast<nb::tuple>(rivals)) {
    const Plan& plan = nb::cast<const Plan&>(rival);
    if (plan.matches(outline) && plan.can_serve_now()) {
      return nb::borrow(rival);
    }
  }
  return {};
}

nb::object Plan::dispatch(nb::dict plans, nb::handle tree) {
  Outline outline;
  nb::object match = outline.read(tree.ptr(), true) ? find(plans, outline) : nb::object();
  if (!match) return nb::none();
  const Plan& plan = *nb::inst_ptr<Plan>(match);
  return nb::make_tuple(plan.payload_, plan.gathered(outline));
}

Caller::Caller(nb::object plans, nb::object by_shape) : plans_(plans), by_shape_(by_shape) {}

// Moves the static arguments to `taken`, and leaves None in their places. `kwargs` may be null.
// The result is false if Python has yet to work out which they are, for this shape of call.
bool Caller::take_statics(nb::object& args, nb::object& kwargs, Refs<128>& taken) const {
  Refs<> shape, unused;
  shape.push_back(nb::int_(PyTuple_GET_SIZE(args.ptr())).ptr());
  if (kwargs) read_dict(kwargs.ptr(), shape, unused);
  nb::object chosen = find_in_dict(by_shape_, tuple_of(shape));
  if (!chosen) return false;
  Borrowed rest;
  read_sequence(args.ptr(), rest);
  if (kwargs) kwargs = checked(PyDict_Copy(kwargs.ptr()));
  for (nb::handle place : nb::borrow<nb::tuple>(PyTuple_GET_ITEM(chosen.ptr(), 0))) {
    if (PyLong_Check(place.ptr())) {
      taken.push_back(std::exchange(rest[nb::cast<size_t>(place)], Py_None));
    } else {
      taken.push_back(nb::object(kwargs[place]).ptr());
      kwargs[place] = nb::none();
    }
  }
  args = tuple_of(rest);
  return true;
}

// The result is null if there is no plan for these arguments, or they do not fit it.
nb::object Caller::call_planned(nb::object args, nb::object kwargs) const {
  if (plans_.is_none()) return {};
  Refs<128> flat;
  if (!by_shape_.is_none() && !take_statics(args, kwargs, flat)) return {};
  Outline outline;
  if (!outline.read_call(args.ptr(), kwargs.ptr())) return {};
  nb::object match = Plan::find(plans_, outline);
  if (!match) return {};
  const Plan& plan = *nb::inst_ptr<Plan>(match);
  if (plan.payload_.is_none() || !plan.route(outline, flat)) return {};
  return checked(PyObject_Vectorcall(plan.payload_.ptr(), flat.begin(), flat.size(), nullptr));
}

PyObject* Caller::call(PyObject* self, PyObject* args, PyObject* kwargs) {
  return at_boundary([&] {
    nb::handle caller = self;
    auto keywords = [&] { return kwargs ? nb::borrow<nb::dict>(kwargs) : nb::dict(); };
    try {
      nb::object result = nb::inst_ready(caller) ? nb::inst_ptr<Caller>(caller)->call_planned(
                                                       nb::borrow(args), nb::borrow(kwargs))
                                                 : nb::object();
      return result ? result : caller.attr("_call_in_full")(nb::handle(args), keywords());
    } catch (nb::python_error& error) {
      if (!error.matches(PyExc_Exception)) throw;
      nb::object result = caller.attr("_recover")(error.value(), nb::handle(args), keywords());
      if (result.is(Py_NotImplemented)) throw;
      return result;
    }
  });
}

int Caller::traverse(PyObject* self, visitproc visit, void* arg) {
  Py_VISIT(Py_TYPE(self));
  if (!nb::inst_ready(self)) return 0;
  Py_VISIT(nb::inst_ptr<Caller>(self)->plans_.ptr());
  Py_VISIT(nb::inst_ptr<Caller>(self)->by_shape_.ptr());
  return 0;
}

}  // namespace sapwood
