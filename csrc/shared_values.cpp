#include "shared_values.h"

namespace sapwood {
namespace {

#ifdef SAPWOOD_KNOWS_LAYOUT
// Whether the instance is seen to hold just these values, under these indices and in this order.
bool reads_as(nb::handle obj, const std::vector<uint32_t>& indices, nb::tuple values) {
  SharedValues shared = SharedValues::of(obj.ptr());
  if (!shared || shared.size() != indices.size() || shared.order().indices != indices) return false;
  return std::all_of(indices.begin(), indices.end(),
                     [&](uint32_t index) { return values[index].is(shared.items()[index]); });
}

// Each step relies only on what the earlier ones have shown, and nothing is written until the last.
bool passes_probe(nb::type_object cls) {
  const char* names[] = {"a", "b", "c"};
  nb::tuple values = nb::make_tuple(nb::list(), nb::list(), nb::list());
  auto filled = [&](std::vector<uint32_t> indices) {
    nb::object obj = cls();
    for (uint32_t index : indices) nb::setattr(obj, names[index], values[index]);
    return obj;
  };
  nb::object first = filled({0, 1, 2}), opened = filled({1, 0}), edited = filled({2, 1, 0});
  nb::delattr(edited, "b");

  // This follows no pointer. It shows that the words before an instance are where we expect them.
  nb::object dict = checked(PyObject_GenericGetDict(opened.ptr(), nullptr));
  if (!PyType_HasFeature(Py_TYPE(opened.ptr()), Py_TPFLAGS_MANAGED_DICT) ||
      reinterpret_cast<PyObject**>(opened.ptr())[-3] != dict.ptr()) {
    return false;
  }
  if (!reads_as(opened, {1, 0}, values) || !reads_as(first, {0, 1, 2}, values) ||
      !reads_as(edited, {2, 0}, values)) {
    return false;
  }

  nb::object made = allocate_instance(reinterpret_cast<PyTypeObject*>(cls.ptr()));
  if (!reads_as(made, {}, values)) return false;
  for (uint32_t index : {2, 0})
    SharedValues::of(made.ptr()).append(index, nb::object(values[index]).ptr());
  return made.attr("c").is(values[2]) && made.attr("a").is(values[0]) && !nb::hasattr(made, "b") &&
         nb::list(made.attr("__dict__")).equal(nb::list(edited.attr("__dict__")));
}
#endif

}  // namespace

bool SharedValues::prove([[maybe_unused]] nb::type_object cls) {
#ifdef SAPWOOD_KNOWS_LAYOUT
  type_flag_ = Py_TPFLAGS_MANAGED_DICT;
  try {
    if (passes_probe(cls)) return true;
  } catch (nb::python_error&) {  // What was written could not be read back.
  }
  type_flag_ = 0;
#endif
  return false;
}

}  // namespace sapwood
