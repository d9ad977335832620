#include "proofs.h"

#include <cstring>

#include "shared_values.h"
#include "types.h"

namespace sapwood {
namespace {

// An open-addressed set of digests. When it is full it starts again, which costs only new proofs.
class ProofTable {
 public:
  NB_INLINE bool has(uint64_t digest) {
    nb::ft_lock_guard lock(mutex_);
    return place_for(digest) == digest;
  }

  void add(uint64_t digest) {
    nb::ft_lock_guard lock(mutex_);
    if (2 * used_ >= places_.size()) make_room();
    used_ += std::exchange(place_for(digest), digest) == kEmpty;
  }

  void remove(uint64_t digest) {
    nb::ft_lock_guard lock(mutex_);
    if (uint64_t& place = place_for(digest); place == digest) place = kRemoved;
  }

 private:
  static constexpr uint64_t kEmpty = 0, kRemoved = 2;  // Digests are odd.
  static constexpr size_t kMostKept = 1 << 20;

  NB_INLINE uint64_t& place_for(uint64_t digest) {
    size_t index = digest >> 32 & mask_;
    while (places_[index] != digest && places_[index] != kEmpty) index = (index + 1) & mask_;
    return places_[index];
  }

  void make_room() {
    std::vector<uint64_t> kept;
    for (uint64_t digest : places_) {
      if (digest & 1) kept.push_back(digest);
    }
    if (kept.size() >= kMostKept) kept.clear();
    size_t size = 64;
    while (size < 3 * kept.size()) size *= 2;
    places_ = std::vector<uint64_t>(size, kEmpty);
    mask_ = size - 1;
    used_ = kept.size();
    for (uint64_t digest : kept) place_for(digest) = digest;
  }

  nb::ft_mutex mutex_;
  std::vector<uint64_t> places_ = std::vector<uint64_t>(64, kEmpty);
  size_t mask_ = 63, used_ = 0;
};

ProofTable proofs;

// With `kMayRunCode` false it borrows everything, and gives up where Python code might have to run.
template <bool kMayRunCode>
class Digest {
 public:
  explicit Digest(PyObject* watch) : hash_(address_of(watch)) {}

  uint64_t result() const { return mix(hash_, 0) | 1; }

  NB_INLINE bool add(PyObject* value, int depth) {
    if (!PyFloat_CheckExact(value)) return add_other(value, depth);
    add_number(PyFloat_AS_DOUBLE(value));
    return true;
  }

  nb::handle by_address;  // If this is a list, it gains the values that count by their address.

 private:
  static constexpr int kDeepest = 4;
  static constexpr size_t kMostWords = 8192;

  NB_INLINE void add_word(uint64_t word) { hash_ = mix(hash_, word); }

  NB_INLINE void add_number(double number) {
    uint64_t bits;
    std::memcpy(&bits, &number, sizeof bits);
    add_word(bits);
  }

  NB_NOINLINE bool add_other(PyObject* value, int depth) {
    PyTypeObject* type = Py_TYPE(value);
    add_word(address_of(type));
    if (type == &PyLong_Type || type == &PyUnicode_Type || type == &PyBytes_Type) {
      int overflow = 1;  // An int goes by its value if it can, since -1 and -2 have one hash.
      long long number = type == &PyLong_Type ? PyLong_AsLongLongAndOverflow(value, &overflow) : 0;
      add_word(overflow ? PyObject_Hash(value) : number);
    } else if (value == Py_None || type == &PyBool_Type) {
      add_word(address_of(value));
    } else if (type == &PyComplex_Type) {
      add_number(PyComplex_RealAsDouble(value));
      add_number(PyComplex_ImagAsDouble(value));
    } else if (PyTuple_Check(value) || PyList_Check(value) || PyDict_Check(value) ||
               find_node_class(type)) {
      return depth == kDeepest || add_contents(value, depth + 1);
    } else if (PyFloat_Check(value)) {
      add_number(PyFloat_AS_DOUBLE(value));
    } else if (type == callbacks.ndarray) {
      add_buffer(value);
    } else {
      TypeCategory category = kMayRunCode ? type_info(value).category : known_category(value);
      if (category == TypeCategory::kNumpyScalar && !PyObject_CheckBuffer(value)) {
        add_word(PyObject_Hash(value));
      } else if (category == TypeCategory::kNumpyScalar) {
        if (!kMayRunCode) return false;
        add_buffer(value);
      } else {
        add_word(address_of(value));
        if (by_address) checked(PyList_Append(by_address.ptr(), value));
      }
    }
    return true;
  }

  bool add_contents(PyObject* value, int depth) {
    std::conditional_t<kMayRunCode, Refs<>, Borrowed> keys, items;
    if (PyDict_Check(value)) {
      read_dict(value, keys, items);
    } else if (PyTuple_Check(value) || PyList_Check(value)) {
      read_sequence(value, items);
    } else if (SharedValues shared = SharedValues::of(value)) {
      for (size_t at = 0; at < shared.size(); ++at) {
        if (PyObject* item = shared.in_order(at)) items.push_back(item);
      }
    } else {
      if (!kMayRunCode) return false;
      nb::object stored = callbacks.call("stored_attributes", nb::handle(value));
      Refs<> names;
      read_dict(stored.ptr(), names, items);
    }
    add_word(items.size());
    auto add_item = [&](PyObject* item) { return add(item, depth); };
    return std::all_of(keys.begin(), keys.end(), add_item) &&
           std::all_of(items.begin(), items.end(), add_item);
  }

  // A large array is sampled, so that a flatten does not take time in proportion to it.
  void add_buffer(PyObject* value) {
    Py_buffer view;
    if (PyObject_GetBuffer(value, &view, PyBUF_STRIDES) < 0) return PyErr_Clear();
    bool is_in_one_piece = PyBuffer_IsContiguous(&view, 'C');
    size_t size = view.len, width = is_in_one_piece ? 8 : view.itemsize;
    size_t count = width ? (size + width - 1) / width : 0;
    for (int axis = 0; axis < view.ndim; ++axis) add_word(view.shape[axis]);
    for (size_t index = 0; index < count; index += count / kMostWords + 1) {
      Py_ssize_t offset = is_in_one_piece ? index * width : 0, rest = index;
      for (int axis = is_in_one_piece ? 0 : view.ndim; axis--; rest /= view.shape[axis]) {
        offset += rest % view.shape[axis] * view.strides[axis];
      }
      uint64_t word = 0;
      std::memcpy(&word, static_cast<char*>(view.buf) + offset,
                  std::min({sizeof word, width, size - index * width}));
      add_word(word);
    }
    PyBuffer_Release(&view);
  }

  uint64_t hash_;
};

}  // namespace

bool is_plainly_proven(PyObject* watch, PyObject* const* array,
                       const std::vector<uint32_t>& positions) {
  Digest<false> digest(watch);
  for (uint32_t position : positions) {
    if (!array[position] || !digest.add(array[position], 0)) return false;
  }
  return proofs.has(digest.result());
}

bool is_proven(PyObject* watch, const Borrowed& values) {
  Digest<true> digest(watch);
  for (PyObject* value : values) digest.add(value, 0);
  return proofs.has(digest.result());
}

nb::object note_proof(nb::handle watch, nb::tuple values) {
  nb::list by_address;
  Digest<true> digest(watch.ptr());
  digest.by_address = by_address;
  for (nb::handle value : values) digest.add(value.ptr(), 0);
  proofs.add(digest.result());
  return nb::make_tuple(digest.result(), by_address);
}

void forget_proof(uint64_t digest) { proofs.remove(digest); }

}  // namespace sapwood
