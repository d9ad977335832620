"""`check`: looks at every place in a tree for what would make a transform fail or go wrong.

It finds what one flatten cannot see, such as a part that stands at two paths, or a static function
that holds a parameter. sapwood's own nodes keep the laws of a pytree by construction, and those
that other code registered are tried on copies. `calls` then tries the user's function.
"""

import itertools
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import jax

from sapwood import _compat, _steps
from sapwood._errors import (
    CheckError,
    OptionError,
    SapwoodError,
    StructureError,
    first_line,
    listing,
    type_name,
)
from sapwood._explain.calls import Calls
from sapwood._paths import rebuilding
from sapwood._paths.cursor import Cursor
from sapwood._replay import proof, running
from sapwood._replay.comparing import Comparison
from sapwood._rules import contents, diagnosis, introspection, leaves, static_keys

_BYPASS_INIT = "Rebuild with object.__new__, or leave the class to register_model."


def _is_foreign(cursor: Cursor) -> bool:
    """Whether a rebuild of this node runs other code than sapwood's or JAX's."""
    is_builtin = cursor.value is None or type(cursor.value) in (tuple, list, *contents.DICTS)
    return not (is_builtin or cursor.is_registered)


def _is_mutable(value: object) -> bool:
    """Other people's nodes count too, since JAX unties them just as it does ours."""
    params = getattr(value, "__dataclass_params__", None)
    is_frozen = isinstance(value, tuple) or (params and params.frozen)
    has_attributes = not is_frozen and bool(introspection.stored_attributes(value))
    return has_attributes or rebuilding.is_mutable_part(value)


class _Inspection:
    """One walk of a tree, and then the questions that need the whole of it."""

    def __init__(self, root: Cursor) -> None:
        self.places: dict[Cursor, list[str]] = {}  # It has the problems of each, in leaf order.
        self.closed: set[Cursor] = set()  # These cannot be flattened, or stand at an earlier path.
        self.above_leaves: dict[int, Cursor] = {}  # It has each such node's first place, by id.
        endless = []
        try:
            for cursor in root.walk(not_below=self.closed):
                problem = None if cursor.is_static else self.visit(cursor)
                self.places[cursor] = [problem] if problem else []
            self.try_rebuilds()
            self.look_into_static_values()
        except StructureError as error:
            endless = [str(error)]
        found = (f"{at.label}: {each}" for at, problems in self.places.items() for each in problems)
        self.problems = [*found, *endless]

    def visit(self, cursor: Cursor) -> str | None:
        value = cursor.value
        try:
            if cursor.is_registered:
                proof.prove_strictly(value)
            is_leaf = cursor.inner is None
        except (StructureError, Warning):
            raise
        except Exception as error:
            self.closed.add(cursor)
            failure = f"{type_name(value)} cannot be flattened ({first_line(error)})."
            return str(error) if isinstance(error, SapwoodError) else failure
        if is_leaf:
            self.note_ancestors(cursor)
            return diagnosis.leaf_problem(value, cursor.holder) or leaves.lost_meaning(
                value, "it", "JAX"
            )
        first = self.above_leaves.get(id(value))
        # A part that is inside itself is left to the walk, which names the cycle.
        if first and _is_mutable(value) and first not in cursor.lineage():
            self.closed.add(cursor)
            self.note_ancestors(cursor)
            return (
                f"this {type_name(value)} is also at {first.label}, and a rebuild would untie "
                "them. Keep it in one place, copy it, or fit it through Parameters."
            )
        return None

    def note_ancestors(self, cursor: Cursor) -> None:
        for above in itertools.islice(cursor.lineage(), 1, None):
            if id(above.value) in self.above_leaves:
                break
            if type(above.value) is not tuple:  # Python makes one tuple of equal constants.
                self.above_leaves[id(above.value)] = above

    def try_rebuilds(self) -> None:
        """Rebuild the tree from its leaves up, once with the real ones and once with placeholders.

        An unflatten may damage what it is given, so it gets only these copies, and a node is not
        tried if a child of it has none.
        """
        real: dict[Cursor, Any] = {}
        blank: dict[Cursor, Any] = {}
        for cursor, problems in reversed(self.places.items()):
            if cursor.is_static or cursor in self.closed:
                continue
            if cursor.inner is None:
                real[cursor], blank[cursor] = leaves.unshared(cursor.value), object()
            elif all(map(real.__contains__, children := cursor.children)):
                below = [real[each] for each in children], [blank[each] for each in children]
                if _is_foreign(cursor):
                    trial = _Trial(cursor, *below)
                    problems += trial.problems()
                    if trial.copies:
                        real[cursor], blank[cursor] = trial.copies
                    continue
                try:
                    real[cursor], blank[cursor] = map(cursor.with_children, below)
                except Exception as error:  # It comes from a `__post_init__` that runs again.
                    name = type_name(cursor.value)
                    problems.append(f"{name} cannot be rebuilt ({first_line(error)}).")

    def look_into_static_values(self) -> None:
        """Flatten refuses only what one instance can see. Here the whole tree is known."""
        arrays = (at for at in self.places if not at.is_static and leaves.is_array(at.value))
        traced = self.above_leaves | {id(leaf.value): leaf for leaf in arrays}
        for cursor, problems in self.places.items():
            if cursor.is_static or (isinstance(cursor.value, dict) and cursor not in self.closed):
                keys = [
                    key for key in diagnosis.parts_used_as_keys(cursor.value) if id(key) in traced
                ]
                problems += (f"it {diagnosis.keyed_by_part_message(key)}" for key in keys[:1])
            if cursor.is_static and (held := _traced_value_in(cursor, traced)):
                problems.append(
                    f"it is static, but holds {held.label}, and would go on reading the original "
                    "after a transform. Pass that as an argument, or use jax.tree_util.Partial."
                )


def _traced_value_in(static: Cursor, traced: dict[int, Cursor]) -> Cursor | None:
    # Unrelated floats are often one object, so they count only within one instance.
    siblings = static.parent.children if static.parent and callable(static.value) else ()
    floats = {id(each.value): each for each in siblings if type(each.value) is float}
    held = map(id, static_keys.reachable([static.value]))
    return next(filter(None, (traced.get(n) or floats.get(n) for n in held)), None)


def _is_alike(first: Any, second: Any, owners: tuple[Any, Any] = (None, None)) -> bool:
    """The contents decide for arrays and new objects, and `==` forgives the order of a dict."""
    return Comparison(owners).agrees(first, second) or _compat.equal_aux(first, second)


def _is_untouched(first: Any, second: Any) -> bool:
    """Only `==` tells two placeholders apart, but it takes an array of one for the placeholder."""
    return Comparison().agrees(first, second) and _compat.equal_aux(first, second)


def _holds_array(value: Any) -> bool:
    return any(map(leaves.is_array, contents.innermost_items(value)))


def _unshared(value: Any) -> Any:
    """A copy of the containers and NumPy arrays in a value."""
    return running.mapped(value, lambda item, _: leaves.unshared(item), opens_parts=False)


class _Trial:
    """Tries the laws on one foreign node, given copies of its children: real, and blank."""

    def __init__(self, cursor: Cursor, real: list[Any], blank: list[Any]) -> None:
        self.cursor, self.real, self.blank = cursor, real, blank
        self.cls, self.name = type(cursor.value), type_name(cursor.value)
        self.children = [child.value for child in cursor.children]
        self.stored = introspection.stored_attributes(cursor.value)
        traced = set(map(id, self.children))
        self.settings = {name: v for name, v in self.stored.items() if id(v) not in traced}
        self.copies: tuple[Any, Any] | None = None  # The node's own, if it can be rebuilt.

    def attributes(self, names: Iterable[Any]) -> str:
        return listing(_steps.attribute(self.cls, name) for name in names) or self.name

    def child_name(self, index: int) -> str:
        """The attribute that holds a child, even where the registration gives no keys."""
        child = self.cursor.children[index]
        names = [name for name, value in self.stored.items() if value is child.value]
        if names and isinstance(child.step.name, int):
            return self.attributes(names[:1])
        return self.name + child.step.text

    def rebuild(self, children: list[Any]) -> Any:
        # Its aux data may be the instance's own lists.
        duplicate = introspection.shallow_copy(self.cursor.value)
        for name, value in self.stored.items():
            introspection.store(duplicate, name, _unshared(value))
        return Cursor(duplicate).with_children(_unshared(children))

    def problems(self) -> Iterator[str]:
        yield from self.aux_problems()
        children, aux = _compat.flatten_one_level(self.cursor.value) or ((), None)
        if not (_is_alike(list(children), self.children) and _is_alike(aux, self.cursor.aux)):
            yield (
                f"{self.name}'s flatten and flatten_with_keys disagree, so paths name the wrong "
                "values. Derive one from the other."
            )
            return
        try:
            rebuilt = self.rebuild(self.real)
        except Exception as error:
            yield f"{self.name} cannot be rebuilt ({first_line(error)}). {_BYPASS_INIT}"
            return
        yield from self.attribute_problems(rebuilt)
        yield from self.children_problems(rebuilt)

    def aux_problems(self) -> Iterator[str]:
        statics = [each.value for each in self.cursor.inner or () if each.is_static]
        if _holds_array([self.cursor.aux, *statics]):
            names = (name for name, value in self.settings.items() if _holds_array(value))
            yield f"{self.attributes(names)} puts an array in the aux data. Make it a child."
        elif not introspection.is_hashable(self.cursor.aux):
            names = (
                n for n, value in self.settings.items() if not introspection.is_hashable(value)
            )
            yield (
                f"{self.attributes(names)} makes the aux data unhashable, so edits go unseen. "
                "Use a tuple."
            )

    def attribute_problems(self, rebuilt: Any) -> Iterator[str]:
        if type(rebuilt) is not self.cls:
            yield f"{self.name} is rebuilt as a {type_name(rebuilt)}. Return the same class."
            return
        after, owners = introspection.stored_attributes(rebuilt), (self.cursor.value, rebuilt)
        parts = {id(child.value) for child in self.cursor.children if child.inner}
        for name, value in self.stored.items():
            # A list of parts would show their faults as this node's.
            is_own = parts.isdisjoint(map(id, contents.innermost_items(value)))
            if name not in after:
                if not introspection.is_cached_property(self.cls, name):
                    yield f"{self.attributes([name])} is lost by a rebuild. Carry it in flatten."
            elif is_own and name in self.settings and not _is_alike(value, after[name], owners):
                yield (
                    f"{self.attributes([name])} is {diagnosis.show(value)}, but "
                    f"{diagnosis.show(after[name])} after a rebuild. Carry it in flatten."
                )

    def children_problems(self, rebuilt: Any) -> Iterator[str]:
        is_same: Callable[[Any, Any], bool]
        try:
            blank = self.rebuild(self.blank)
            given, returned, is_same = self.blank, Cursor(blank).children, _is_untouched
        except Exception as error:
            yield (
                f"{listing(self.rejected_children()) or self.name} rejects placeholders on rebuild "
                f"({first_line(error)}), which vmap and others rely on. {_BYPASS_INIT}"
            )
            blank = rebuilt
            given, returned, is_same = self.real, Cursor(rebuilt).children, _is_alike
        self.copies = rebuilt, blank
        if len(returned) != len(given):
            yield f"{self.name} has {len(given)} children, but {len(returned)} after a rebuild."
            return
        for index, (before, after) in enumerate(zip(given, returned, strict=True)):
            if not is_same(before, after.value):
                yield f"{self.child_name(index)} is edited by a rebuild. {_BYPASS_INIT}"

    def rejected_children(self) -> Iterator[str]:
        for index, blank in enumerate(self.blank):
            try:
                self.rebuild([*self.real[:index], blank, *self.real[index + 1 :]])
            except Exception:
                yield self.child_name(index)


def check(tree: Any, fn: Callable[[Any], Any] | None = None) -> None:
    """Look for anything that would make a transform of `tree` fail or go silently wrong.

    Classes that others registered are tried too, and constructors may be run on scratch instances.

    Args:
        tree: Any pytree. It is left as it was.
        fn: A function of the tree, such as a loss. If the tree has no other problem, this is called
            on it, on a rebuilt copy and under `jit`, and the results must agree to rounding. There
            is a warning for float leaves that it never reads.

    Raises:
        CheckError: With one line for each problem, giving its path and the fix.

    Examples:
        >>> sw.check({"mass": 2.0})
        >>> sw.check({"mass": "2.0"})  # doctest: +ELLIPSIS
        Traceback (most recent call last):
        sapwood.CheckError: Found 1 problem:
          mass: '2.0' (str) is not a JAX type. Move it out of the dict, ...
    """
    if fn is not None and not callable(fn):
        raise OptionError(
            f"check was given a {type_name(fn)} as fn. Pass the tree, then a function."
        )
    root = Cursor(tree)
    problems = _Inspection(root).problems
    if fn is not None and not problems:
        with jax.default_matmul_precision("highest"):  # A GPU would round more than a CPU.
            problems = list(Calls(root, fn).problems())
    if problems:
        count = "1 problem" if len(problems) == 1 else f"{len(problems)} problems"
        raise CheckError("\n  ".join([f"Found {count}:", *problems]))
