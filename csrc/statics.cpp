#include "statics.h"

#include "node_class.h"
#include "split.h"
#include "tokens.h"

namespace sapwood {
namespace {

// The result is null once the Aux is dying, or the collector has known it to be garbage.
NB_INLINE nb::object strong_reference(const Aux& aux) {
#ifdef Py_GIL_DISABLED
  PyObject* object = nullptr;
  PyWeakref_GetRef(aux.self.ptr(), &object);
  return nb::steal(object);
#else
  return nb::borrow(target_of(aux.self.ptr()));
#endif
}

// Every live Aux, by hash. Nothing under `mutex_` runs Python code or drops a reference.
class InternTable {
 public:
  // A live Aux with this hash that is not among `rejected`. If there is none, `fresh` is added.
  NB_INLINE AuxRef next_rival(uint64_t hash, const Refs<2>& rejected, Aux* fresh) {
    nb::ft_lock_guard lock(mutex_);
    for (Aux* aux = bucket(hash); aux; aux = aux->next) {
      if (aux->hash != hash || is_among(*aux, rejected)) continue;
      if (nb::object object = strong_reference(*aux)) return {std::move(object), aux};
    }
    if (fresh) add(fresh);
    return {};
  }

  NB_INLINE AuxRef find_atoms(const StaticValues& atoms, uint64_t hash) {
    nb::ft_lock_guard lock(mutex_);
    for (Aux* aux = bucket(hash); aux; aux = aux->next) {
      if (aux->hash != hash || aux->layout != atoms.layout || aux->mask != atoms.mask) continue;
      size_t agreed = 0;
      for (PyObject* value : aux->statics) {
        if (atoms.items[agreed] != value && !same_atom(atoms.items[agreed], value)) break;
        ++agreed;
      }
      if (agreed < atoms.count) continue;
      if (nb::object object = strong_reference(*aux)) return {std::move(object), aux};
    }
    return {};
  }

  void remove(Aux* aux) {
    nb::ft_lock_guard lock(mutex_);
    for (Aux** link = &bucket(aux->hash); *link; link = &(*link)->next) {
      if (*link == aux) {
        *link = aux->next;
        --size_;
        return;
      }
    }
  }

  // Keeps recent harmless entries alive, so that a loop of flattens does not remake them.
  void keep(nb::object aux) {
    nb::ft_lock_guard lock(mutex_);
    std::swap(aux, kept_[next_kept_++ % kKept]);  // The old one dies after the lock is released.
  }

 private:
  static constexpr size_t kKept = 1024;

  Aux*& bucket(uint64_t hash) { return buckets_[hash & (buckets_.size() - 1)]; }

  static bool is_among(const Aux& aux, const Refs<2>& objects) {
    for (PyObject* object : objects) {
      if (nb::inst_ptr<Aux>(object) == &aux) return true;
    }
    return false;
  }

  void link(Aux* aux) { aux->next = std::exchange(bucket(aux->hash), aux); }

  NB_NOINLINE void add(Aux* fresh) {
    if (size_ * 2 > buckets_.size()) {
      for (Aux* aux : std::exchange(buckets_, std::vector<Aux*>(buckets_.size() * 2))) {
        while (aux) link(std::exchange(aux, aux->next));
      }
    }
    link(fresh);
    ++size_;
  }

  nb::ft_mutex mutex_;
  std::vector<Aux*> buckets_ = std::vector<Aux*>(4 * kKept);
  size_t size_ = 0;
  nb::object kept_[kKept];
  size_t next_kept_ = 0;
};

InternTable& table = *new InternTable;  // It outlives static destructors, as treedefs do.

NB_INLINE void tokenize(const Layout& layout, PyObject* const* values, nb::handle owner,
                        Tokens& tokens) {
  for (const Layout::Attribute& attribute : layout.attributes) {
    PyObject* value = *values++;
    if (value == callbacks.child.ptr()) {
      tokens.add_child();
    } else {
      tokens.add(value, attribute.role == Role::kStaticField, {layout.cls, attribute.name, owner});
    }
  }
}

// The interned Aux with these tokens. Failing that, `fresh` is interned and nothing is returned.
NB_INLINE AuxRef find_or_add(const Layout& layout, const Tokens& tokens, Aux* fresh) {
  Refs<2> rejected;
  for (;;) {  // Comparing runs users' code, during which the table may change.
    AuxRef rival = table.next_rival(tokens.hash(), rejected, fresh);
    if (!rival.aux || (rival.aux->layout == &layout && tokens.equal(rival.aux->tokens))) {
      return rival;
    }
    rejected.push_back(rival.object.ptr());
  }
}

void take_values(Aux& aux, PyObject* const* values, nb::handle owner) {
  const Layout& layout = *aux.layout;
  Refs<> kept;
  for (const Layout::Attribute& attribute : layout.attributes) {
    PyObject* value = values[kept.size()];
    if (value == callbacks.child.ptr()) {
      kept.push_back(value);
      ++aux.child_count;
      continue;
    }
    Site site{layout.cls, attribute.name, owner};
    nb::object copy = naming_depth_errors(site, value, [&] { return snapshot(value); });
    if (!copy.is(value)) {
      aux.copied.resize(layout.attributes.size());
      aux.copied[kept.size()] = true;
    }
    if (needs_pin(attribute.role, value, site)) {
      if (!aux.pins) aux.pins = nb::dict();
      aux.pins[nb::handle(attribute.name)] = copy;
    }
    if (kept.size() < StaticValues::kMost) aux.mask |= uint32_t{1} << kept.size();
    aux.statics.push_back(copy.ptr());
    kept.push_back(copy.ptr());
  }
  aux.values = tuple_of(kept);
  aux.is_simple = aux.copied.empty() && !aux.pins && !layout.after_rebuild;
}

// Shows Python the instance of a new Aux, until it has seen enough of those that split in this way.
void show_to_python(const Layout& layout, PyObject* const* values, nb::handle owner) {
  if (owner.is(callbacks.child)) return;  // The values belong to no instance.
  uint64_t split = 0;
  for (size_t index = 0; index < layout.attributes.size(); ++index) {
    split = split * 3 + (values[index] == callbacks.child.ptr());
  }
  nb::int_ code(split);
  if (checked(PySet_Contains(layout.seen_splits.ptr(), code.ptr()))) return;
  nb::object is_enough = find_node_class(layout.type())->admit_instance(owner);
  if (is_enough.is_none()) throw ReadAgain();
  if (is_enough.is(Py_True)) checked(PySet_Add(layout.seen_splits.ptr(), code.ptr()));
}

NB_NOINLINE AuxRef make_aux(nb::handle layout_object, const Layout& layout, PyObject* const* values,
                            nb::handle owner, const Tokens& live_tokens) {
  show_to_python(layout, values, owner);
  nb::object object = nb::inst_alloc(reinterpret_cast<PyObject*>(Aux::type));
  Aux* aux = new (nb::inst_ptr<Aux>(object)) Aux;
  nb::inst_mark_ready(object);
  if (kHasGil) Aux::offset = address_of(aux) - address_of(object.ptr());
  aux->layout_object = nb::borrow(layout_object);
  aux->layout = &layout;
  take_values(*aux, values, owner);

  // User code may have edited a list since it was read: the tokens must describe the snapshot.
  Tokens copy_tokens(&layout);
  if (!aux->copied.empty()) {
    tokenize(layout, PySequence_Fast_ITEMS(aux->values.ptr()), owner, copy_tokens);
  }
  const Tokens& tokens = aux->copied.empty() ? live_tokens : copy_tokens;
  aux->tokens = tokens.to_tuple();
  aux->hash = tokens.hash();
  aux->self = checked(PyWeakref_NewRef(object.ptr(), nullptr));

  aux->is_small = tokens.are_small();

  AuxRef winner = find_or_add(layout, tokens, aux);
  if (winner.aux) return winner;
  if (aux->is_small) table.keep(object);
  return {std::move(object), aux};
}

nb::object snapshot_dict(PyObject* dict, int depth) {
  Refs<> keys, items;
  read_dict(dict, keys, items);
  nb::dict copy;
  for (size_t index = 0; index < keys.size(); ++index) {
    copy[nb::handle(keys[index])] = snapshot(items[index], depth + 1);
  }
  return copy;
}

}  // namespace

Aux::~Aux() { table.remove(this); }

int Aux::traverse(PyObject* self, visitproc visit, void* arg) {
  Py_VISIT(Py_TYPE(self));
  if (!nb::inst_ready(self)) return 0;
  Aux* aux = nb::inst_ptr<Aux>(self);
  Py_VISIT(aux->values.ptr());
  Py_VISIT(aux->tokens.ptr());
  Py_VISIT(aux->pins.ptr());
  return 0;
}

AuxRef intern(nb::handle layout_object, const Layout& layout, PyObject* const* values,
              nb::handle owner) {
  Tokens tokens(&layout);
  tokenize(layout, values, owner, tokens);
  AuxRef known = find_or_add(layout, tokens, nullptr);
  return known.aux ? std::move(known) : make_aux(layout_object, layout, values, owner, tokens);
}

AuxRef find_atoms(const StaticValues& atoms) {
  uint64_t hash = address_of(atoms.layout), atom_hash;  // It must agree with that of Tokens.
  for (size_t index = 0; index < atoms.count; ++index) {
    if (!atoms.items[index] || !hash_atom(atoms.items[index], atom_hash)) return {};
    hash = mix(hash, atom_hash);
  }
  return table.find_atoms(atoms, hash);
}

void validate(PyObject* value, const Site& site) { Tokens(nullptr).add(value, true, site); }

nb::object snapshot(PyObject* value, int depth) {
  PyTypeObject* type = Py_TYPE(value);
  if (type != &PyTuple_Type && type != &PyList_Type && type != &PyDict_Type) {
    bool is_container = PyTuple_Check(value) || PyDict_Check(value) || type == &PySet_Type;
    return is_container ? callbacks.call("snapshot", nb::handle(value), depth) : nb::borrow(value);
  }
  if (depth > callbacks.max_depth) throw TooDeep();
  if (type == &PyDict_Type) return snapshot_dict(value, depth);
  Refs<> items, copies;
  read_sequence(value, items);
  for (PyObject* item : items) copies.push_back(snapshot(item, depth + 1).ptr());
  if (type == &PyList_Type) return checked(PySequence_List(tuple_of(copies).ptr()));
  bool unchanged = std::equal(items.begin(), items.end(), copies.begin());
  return unchanged ? nb::borrow(value) : tuple_of(copies);
}

void init_statics() {
  for (PyObject** marker :
       {&Tokens::open_tuple, &Tokens::open_list, &Tokens::open_dict, &Tokens::close}) {
    *marker = nb::handle(reinterpret_cast<PyObject*>(&PyBaseObject_Type))().release().ptr();
  }
}

}  // namespace sapwood
