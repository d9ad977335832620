#include "scalars.h"

#include <complex>
#include <limits>
#include <type_traits>

#include "types.h"

namespace sapwood {
namespace {

// On a CPU, JAX copies a NumPy array unless its address is a multiple of this. The copy would add a
// tenth to a short call.
constexpr size_t kJaxAlignment = 64;

// Each `convert` returns false, perhaps with an error set, for a value that does not fit.

template <typename T>
NB_INLINE std::enable_if_t<std::is_floating_point_v<T>, bool> convert(PyObject* value, T& out) {
  bool is_float = PyFloat_CheckExact(value);
  double number = is_float ? PyFloat_AS_DOUBLE(value) : PyFloat_AsDouble(value);
  out = static_cast<T>(number);
  return is_float || number != -1.0 || !PyErr_Occurred();
}

template <typename T>
std::enable_if_t<std::is_integral_v<T>, bool> convert(PyObject* value, T& out) {
  long long number = PyLong_AsLongLong(value);
  out = static_cast<T>(number);
  return out == number && (number != -1 || !PyErr_Occurred());
}

bool convert(PyObject* value, bool& out) {
  int truth = PyObject_IsTrue(value);
  out = truth > 0;
  return truth >= 0;
}

template <typename T>
bool convert(PyObject* value, std::complex<T>& out) {
  Py_complex number = PyComplex_AsCComplex(value);
  out = {static_cast<T>(number.real), static_cast<T>(number.imag)};
  return !PyErr_Occurred();
}

// A Python float or int, or NumPy's float64.
NB_INLINE bool is_plain_real(PyObject* value) {
  return PyFloat_CheckExact(value) || PyLong_CheckExact(value) ||
         (PyFloat_Check(value) && type_info(value).category == TypeCategory::kNumpyScalar);
}

}  // namespace

template <typename T>
bool ScalarBuffer::write_all(const std::vector<Route>& routes, PyObject* const* leaves,
                             void* memory) {
  for (const Route& route : routes) {
    if (!convert(leaves[route.leaf], static_cast<T*>(memory)[route.offset])) return false;
  }
  return true;
}

ScalarBuffer::ScalarBuffer(nb::handle description, size_t leaf_count, bool is_for_jit)
    : dtype_(description[0]), size_(nb::cast<size_t>(description[1])), is_for_jit_(is_for_jit) {
  size_t padding = is_for_jit ? kJaxAlignment / nb::cast<size_t>(dtype_.attr("itemsize")) : 0;
  padded_size_ = nb::int_(size_ + padding);
  nb::object leaves = description[2], offsets = description[3];
  for (size_t index = 0; index < nb::len(leaves); ++index) {
    Route route{nb::cast<size_t>(leaves[index]), nb::cast<size_t>(offsets[index])};
    if (route.leaf >= leaf_count || route.offset >= size_) {
      throw nb::index_error("sapwood: internal error: route out of range");
    }
    routes_.push_back(route);
  }
  const std::pair<const char*, Writer> writers[] = {
      {"float32", write_all<float>},
      {"float64", write_all<double>},
      {"int32", write_all<int32_t>},
      {"int64", write_all<int64_t>},
      {"bool", write_all<bool>},
      {"complex64", write_all<std::complex<float>>},
      {"complex128", write_all<std::complex<double>>}};
  nb::object name = dtype_.attr("name");
  for (const auto& [known, writer] : writers) {
    if (name.equal(nb::str(known))) {
      write_ = writer;
      return;
    }
  }
  throw nb::type_error("sapwood: internal error: unsupported buffer dtype");
}

nb::object ScalarBuffer::fill(PyObject* const* leaves) const {
  if (!is_for_jit_) {
    for (const Route& route : routes_) {
      if (!is_plain_real(leaves[route.leaf])) return {};
    }
  }
  // A new vector each time: JAX may read it, without a copy, after the call has returned.
  nb::object vector = callbacks.empty(padded_size_, dtype_);
  Py_buffer view;
  checked(PyObject_GetBuffer(vector.ptr(), &view, PyBUF_WRITABLE));
  size_t gap = is_for_jit_ ? -reinterpret_cast<uintptr_t>(view.buf) % kJaxAlignment : 0;
  Py_ssize_t start = gap / view.itemsize;
  bool fits = write_(routes_, leaves, static_cast<char*>(view.buf) + start * view.itemsize);
  PyBuffer_Release(&view);
  if (fits && !is_for_jit_) return vector;
  if (fits) return checked(PySequence_GetSlice(vector.ptr(), start, start + size_));
  if (PyErr_Occurred() && !PyErr_ExceptionMatches(PyExc_OverflowError)) nb::raise_python_error();
  PyErr_Clear();
  return {};
}

}  // namespace sapwood
