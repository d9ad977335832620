#include "entry_points.h"

#include <structmember.h>

#include "boundary.h"
#include "children.h"
#include "descent.h"
#include "flatten.h"
#include "types.h"
#include "unflatten.h"

namespace sapwood {
namespace {

nb::object keyed_children(const Aux& aux, nb::handle children) {
  Refs<> pairs;
  size_t index = 0;
  for (const Layout::Attribute& attribute : aux.layout->attributes) {
    if (aux.value(index++) != callbacks.child.ptr()) continue;
    nb::object child = nb::borrow(items_of(children)[pairs.size()]);
    pairs.push_back(make_pair(nb::borrow(attribute.key), std::move(child)).ptr());
  }
  return make_children(pairs.begin(), pairs.size());
}

NB_NOINLINE NodeClass* await_node_class(PyObject* obj) {
  callbacks.call("await_registration");
  NodeClass* node_class = find_node_class(Py_TYPE(obj));
  if (!node_class) callbacks.raise("undeclared_error", nb::handle(obj));
  return node_class;
}

NB_NOINLINE nb::object flatten_in_full(NodeClass& node_class, PyObject* obj, FastFlattened& tried) {
  Flattened flat;
  flatten(node_class, obj, tried.missed, flat);
  tried.aux = std::move(flat.aux);
  return make_children(flat.children.begin(), flat.children.size());
}

NB_NOINLINE void watch_descent(PyObject* obj, nb::handle children) {
  callbacks.call("watch_descent", nb::handle(obj), children);
}

template <bool kWithKeys>
SAPWOOD_INLINES_CALLS PyObject* flatten_entry(PyObject*, PyObject* const* args, size_t count,
                                              PyObject* keywords) {
  if (NB_UNLIKELY(PyVectorcall_NARGS(count) != 1 || keywords)) {
    return PyErr_Format(PyExc_TypeError, "flatten() takes 1 argument");
  }
  PyObject* obj = args[0];
  PyObject* result = at_boundary([&] {
    NodeClass* node_class = find_node_class(Py_TYPE(obj));
    if (NB_UNLIKELY(!node_class)) node_class = await_node_class(obj);
    FastFlattened flat;
    nb::object children = try_flatten_fast(*node_class, obj, flat)
                              ? make_children(flat.children, flat.child_count)
                              : flatten_in_full(*node_class, obj, flat);
    if (is_time_to_watch()) watch_descent(obj, children);
    if (kWithKeys) children = keyed_children(*flat.aux.aux, children);
    return make_pair(std::move(children), std::move(flat.aux.object));
  });
  if (NB_UNLIKELY(!result)) restore_recursion_budget();
  return result;
}

SAPWOOD_INLINES_CALLS PyObject* unflatten_entry(PyObject*, PyObject* const* args, size_t count,
                                                PyObject* keywords) {
  if (NB_UNLIKELY(PyVectorcall_NARGS(count) != 2 || keywords)) {
    return PyErr_Format(PyExc_TypeError, "unflatten() takes 2 arguments");
  }
  return at_boundary([&] {
    nb::handle object = args[0];
    if (!Py_IS_TYPE(object.ptr(), Aux::type) || !nb::inst_ready(object)) {
      callbacks.raise("not_aux_error", object);
    }
    const Aux& aux = *nb::inst_ptr<Aux>(object);
    nb::object children =
        PyTuple_CheckExact(args[1]) ? nb::borrow(args[1]) : checked(PySequence_Tuple(args[1]));
    size_t given = PyTuple_GET_SIZE(children.ptr());
    if (given != aux.child_count) callbacks.raise("child_count_error", object, given);
    return unflatten(aux, PySequence_Fast_ITEMS(children.ptr()));
  });
}

// Python calls this with nothing in between, whereas a built-in function has a wrapper.
struct EntryPoint {
  PyObject base;
  vectorcallfunc call;
};

}  // namespace

void add_entry_points(nb::module_& module) {
  static PyMemberDef members[] = {
      {"__vectorcalloffset__", T_PYSSIZET, offsetof(EntryPoint, call), READONLY, nullptr}, {}};
  PyType_Slot slots[] = {
      {Py_tp_call, reinterpret_cast<void*>(PyVectorcall_Call)}, {Py_tp_members, members}, {}};
  PyType_Spec spec = {"sapwood._native.EntryPoint", sizeof(EntryPoint), 0,
                      Py_TPFLAGS_DEFAULT | Py_TPFLAGS_HAVE_VECTORCALL | Py_TPFLAGS_IMMUTABLETYPE |
                          Py_TPFLAGS_DISALLOW_INSTANTIATION,
                      slots};
  nb::object type = checked(PyType_FromSpec(&spec));
  const std::pair<const char*, vectorcallfunc> entry_points[] = {
      {"flatten", flatten_entry<false>},
      {"flatten_with_keys", flatten_entry<true>},
      {"unflatten", unflatten_entry}};
  for (const auto& [name, call] : entry_points) {
    nb::object object =
        checked(PyType_GenericAlloc(reinterpret_cast<PyTypeObject*>(type.ptr()), 0));
    reinterpret_cast<EntryPoint*>(object.ptr())->call = call;
    module.attr(name) = object;
  }
}

}  // namespace sapwood
