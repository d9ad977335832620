#include "reader.h"

#include "types.h"

namespace sapwood {
namespace {

NB_INLINE void apply(const Reading& reading, PyObject* const* array, Attributes& out) {
  out.layout_object = reading.layout_object;
  out.layout = reading.layout;
  for (size_t position : reading.positions) out.values.push_back(array[position]);
  out.record = reading.record < 0 ? nullptr : array[reading.record];
}

}  // namespace

Reader::Reader(PyTypeObject* type, nb::tuple slots, nb::dict readings, nb::object read)
    : has_dict_(has_instance_dict(type)), readings_(readings), read_(read) {
  for (nb::handle slot : slots) slots_.push_back({nb::borrow(slot), slot_offset(slot, type)});
}

void Reader::forget_readings() {
  Reading full_slots;  // these die after the lock is released
  Recent in_place, by_names;
  nb::ft_lock_guard lock(mutex_);
  std::swap(full_slots, full_slots_);
  in_place.swap(in_place_);
  by_names.swap(by_names_);
  ++generation_;
}

template <typename Names, typename Values>
NB_INLINE void Reader::collect(PyObject* obj, Names& names, Values& values) const {
  // First, because making the dict can start a collection, which can run any code.
  nb::object dict = has_dict_ ? checked(PyObject_GenericGetDict(obj, nullptr)) : nb::object();
  if (!slots_.empty()) {
    nb::ft_object_guard guard(obj);
    for (const Slot& slot : slots_) {
      if (PyObject* value = slot_at(obj, slot.offset)) {
        names.push_back(slot.descriptor.ptr());
        values.push_back(value);
      }
    }
  }
  if (dict) read_dict(dict.ptr(), names, values);
}

// Names are compared by address only.
NB_INLINE const Reading* Reader::match(const Borrowed& names) const {
  for (const Reading& reading : by_names_) {
    PyObject* known = reading.names.ptr();
    if (!known || static_cast<size_t>(PyTuple_GET_SIZE(known)) != names.size()) continue;
    size_t agreed = 0;
    while (agreed < names.size() && PyTuple_GET_ITEM(known, agreed) == names[agreed]) ++agreed;
    if (agreed == names.size()) return &reading;
  }
  return nullptr;
}

const Reading* Reader::find_by_names(PyObject* obj, Borrowed& values) const {
  if (lies_in_place(obj)) return nullptr;
  Borrowed names;
  collect(obj, names, values);
  return match(names);
}

void Reader::read(PyObject* obj, Refs<>& held, Attributes& out) {
  PyObject* const* array;
  if (const Reading* reading = find_in_place(obj, array)) {
    apply(*reading, array, out);
    for (PyObject* value : out.values) held.push_back(value);
    if (out.record) held.push_back(out.record);
    return;
  }
  if (!lies_in_place(obj)) {
    Borrowed names;
    collect(obj, names, held);
    nb::ft_lock_guard lock(mutex_);
    if (const Reading* reading = match(names)) return apply(*reading, held.begin(), out);
  }
  read_afresh(obj, held, out);
}

NB_NOINLINE void Reader::read_afresh(PyObject* obj, Refs<>& held, Attributes& out) {
  Refs<> names;
  held.clear();
  collect(obj, names, held);

  // Where each value lies, noted before any Python code can move it.
  Reading reading;
  bool in_place = lies_in_place(obj);
  std::vector<uint32_t> places;
  if (in_place && has_dict_) {
    places = reading.indices = shared_values(obj).indices();
  } else if (in_place) {
    for (const Slot& slot : slots_) places.push_back(slot.offset / sizeof(PyObject*));
  }
  in_place &= places.size() == names.size();
  uint64_t started_in = [&] {
    nb::ft_lock_guard lock(mutex_);
    return generation_;
  }();

  nb::object stored = tuple_of(names);
  nb::object found = find_in_dict(readings_, stored);
  if (!found) found = read_(stored);
  reading.layout_object = found[0];
  reading.layout = &nb::cast<const Layout&>(reading.layout_object);
  for (nb::handle position : found[1]) reading.positions.push_back(nb::cast<uint32_t>(position));
  reading.record = nb::cast<Py_ssize_t>(found[2]);
  apply(reading, held.begin(), out);

  if (in_place) {
    for (uint32_t& position : reading.positions) position = places[position];
    if (reading.record >= 0) reading.record = places[reading.record];
  } else {
    reading.names = stored;
  }
  nb::ft_lock_guard lock(mutex_);
  if (generation_ != started_in) return;
  std::swap(reading, !in_place   ? by_names_[next_by_names_++ % by_names_.size()]
                     : has_dict_ ? in_place_[next_in_place_++ % in_place_.size()]
                                 : full_slots_);
}

void declare(nb::type_object cls, nb::tuple slots, nb::dict readings, nb::object read) {
  auto* type = reinterpret_cast<PyTypeObject*>(cls.ptr());
  if (Reader* reader = find_reader(type)) return reader->forget_readings();
  set_reader(type, new Reader(type, slots, readings, read));
}

}  // namespace sapwood
