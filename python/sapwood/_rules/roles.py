"""What a class declares about each of its attributes.

A `Role` comes from the class alone: from its fields, the options given to `register_model`, and
its float hints. `ClassRules.explain` gives the role of any attribute name, with the reason. Some
roles leave the last word to the attribute's value, and `split` takes it from there.
"""

import enum
import types
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, Final, Literal

import jax

from sapwood._errors import DeclarationError
from sapwood._rules import adapters, float_hints, introspection, leaves

DECLARATION: Final = "__sapwood__"
"""The class attribute that holds what `sapwood.dataclass` was told. It is pickled by this name."""

TRACED_NAMES: Final = "__sapwood_traced__"
"""The instance attribute that lists which attributes stay traced whatever they now hold.

Only an instance whose values would be split differently has it, such as one that was rebuilt with
placeholders. It is pickled with the instance, so its name and its form, a tuple, are fixed.
"""

Option = Literal["static", "dynamic", "transient"]
"""The keyword by which a user asks for a role. Pickles store these words."""


class Role(enum.Enum):
    """What becomes of an attribute. `csrc/rules.h` has the same names and numbers."""

    TRACED_FIELD = 0  # It is traced, and its value is not looked at.
    STATIC_FIELD = 1  # It is static, and must be hashable.
    STATIC = 2  # It is static. Containers are copied, and other unhashables go by identity.
    DYNAMIC = 3  # It is traced, and any new class in its value is registered.
    BY_VALUE = 4  # It is traced if it holds a float, an array or a node.
    BY_VALUE_OR_INT = 5  # It was meant to be a float, so it is traced for ints too.
    TRANSIENT = 6  # A rebuild drops it, so no backend ever sees this role.


SPLIT_BY_VALUE = (Role.BY_VALUE, Role.BY_VALUE_OR_INT)
LOOKS_AT_VALUE = (*SPLIT_BY_VALUE, Role.DYNAMIC)
MAY_BE_TRACED = (Role.TRACED_FIELD, *LOOKS_AT_VALUE)

PLAIN_ROLES = {"static": Role.STATIC, "dynamic": Role.DYNAMIC, "transient": Role.TRANSIENT}
FIELD_ROLES = PLAIN_ROLES | {"static": Role.STATIC_FIELD, "dynamic": Role.TRACED_FIELD}


def marked_as(metadata: Mapping[Any, Any]) -> Option | None:
    """What a dataclass field's metadata asks for, in sapwood's, JAX's or Flax's spelling."""
    if metadata.get("transient"):
        return "transient"
    if metadata.get("static") or not metadata.get("pytree_node", True):
        return "static"
    return "dynamic" if "static" in metadata or "pytree_node" in metadata else None


def is_sapwood_dataclass(cls: type) -> bool:
    return introspection.find_in_mro(cls, DECLARATION) is not None


class ClassRules:
    """The roles of one class's attributes. There is a subclass for each way to declare a class."""

    after_rebuild: Callable[[Any], None] | None = None
    """Each rebuilt instance is passed to this, if it is set."""

    fresh: Mapping[str, Callable[[], Any]] = {}
    """These attributes only tell instances apart. Each comes with what makes a new value for it."""

    aliases: Mapping[Any, str] = {}
    """A descriptor stores the field `name` as `_name`. This maps the one back to the other."""

    cls: type
    declared: dict[Any, tuple[Role, str]]

    def explain(self, name: Any) -> tuple[Role, str]:
        """The role of a stored attribute, and the declaration that it comes from."""
        if declared := self.declared.get(self.public_name(name)):
            return declared
        if introspection.is_cached_property(self.cls, name):
            return Role.TRANSIENT, "cached property"
        return self.explain_undeclared(name)

    def explain_undeclared(self, name: Any) -> tuple[Role, str]:
        raise NotImplementedError

    def role_of(self, name: Any) -> Role:
        return self.explain(name)[0]

    def public_name(self, name: Any) -> Any:
        """What paths call a stored attribute."""
        return self.aliases.get(name, name)

    def in_leaf_order(self, names: Sequence[Any]) -> Iterable[Any]:
        return names

    def kept(self, obj: object) -> dict[Any, Any]:
        """The attributes of an instance that a rebuild keeps."""
        stored = introspection.stored_attributes(obj)
        stored.pop(TRACED_NAMES, None)
        return {name: stored[name] for name in stored if self.role_of(name) is not Role.TRANSIENT}

    def possible_children(self, obj: object) -> dict[Any, Any]:
        """The kept attributes that are not declared static."""
        kept = self.kept(obj)
        return {name: kept[name] for name in kept if self.role_of(name) in MAY_BE_TRACED}


class PlainRules(ClassRules):
    """The rules of a class that `register_model` registered. Most attributes go by value."""

    def __init__(self, cls: type, options: Mapping[str, Option]) -> None:
        self.cls, self.floats = cls, float_hints.float_attributes(cls)
        self.fresh = {
            name: make
            for adapter in adapters.active()
            for name, make in adapter.fresh_attributes(cls).items()
        }
        self.after_rebuild = self.refresh if self.fresh else None
        # The later sources outrank the earlier ones.
        self.declared = {
            field.name: (PLAIN_ROLES[option], f"marked {option}")
            for field in (*introspection.fields_of(cls), *getattr(cls, "__attrs_attrs__", ()))
            if (option := marked_as(field.metadata))
        }
        for name, option in options.items():
            self.declared[name] = PLAIN_ROLES[option], f"named in {option}="
        self.declared |= dict.fromkeys(self.fresh, (Role.TRANSIENT, "new for each instance"))

    def explain_undeclared(self, name: Any) -> tuple[Role, str]:
        return Role.BY_VALUE_OR_INT if name in self.floats else Role.BY_VALUE, ""

    def refresh(self, obj: object) -> None:
        for name, make in self.fresh.items():
            introspection.store(obj, name, make())


class DataclassRules(ClassRules):
    """The rules of a `sapwood.dataclass` or a subclass of one. No role depends on a value."""

    def __init__(self, cls: type) -> None:
        self.cls, self.fields = cls, {field.name: field for field in introspection.fields_of(cls)}
        options, rerun = _inherited_field_options(cls)
        if rerun and hasattr(cls, "__post_init__"):
            self.after_rebuild = self.rerun_post_init
        self.declared = {}
        for name, field in self.fields.items():
            option = options.get(name, "dynamic")
            self.declared[name] = FIELD_ROLES[option], f"{option} field".removeprefix("dynamic ")
            if self.after_rebuild and not field.init:
                self.declared[name] = Role.TRANSIENT, "set by __post_init__"
        self.kept_names = tuple(n for n in self.fields if self.role_of(n) is not Role.TRANSIENT)
        self.static_names = tuple(n for n in self.fields if self.role_of(n) is Role.STATIC_FIELD)
        self.managed = [name for name in self.fields if _is_managed(cls, name)]
        self.aliases = {f"_{name}": name for name in self.managed if f"_{name}" not in self.fields}

    def explain_undeclared(self, name: Any) -> tuple[Role, str]:
        if name == "__orig_class__":  # Calling `Box[int](...)` leaves this on the instance.
            return Role.STATIC, "type arguments"
        return Role.TRACED_FIELD, "undeclared attribute"

    def in_leaf_order(self, names: Sequence[Any]) -> Iterable[Any]:
        """The fields as they were declared, and then the other attributes by name."""
        rank = {name: index for index, name in enumerate(self.fields)}
        present = set(map(self.public_name, names))
        for name in self.managed:
            # A traced value that is stored under some other name still travels, as undeclared.
            is_traced = self.declared[name][0] is Role.TRACED_FIELD
            travels = name in present or (is_traced and present - rank.keys())
            if name in self.kept_names and self.fields[name].init and not travels:
                raise DeclarationError(
                    f"{self.cls.__name__}.{name} is managed by a descriptor, and its value is not "
                    f"on the instance, so a rebuild would lose it. Store it as '_{name}'."
                )
        return sorted(names, key=lambda n: (rank.get(self.public_name(n), len(rank)), str(n)))

    def rerun_post_init(self, obj: Any) -> None:
        """Run `__post_init__`, but keep it from rejecting or converting placeholders."""
        given = introspection.stored_attributes(obj)
        traced = jax.tree.leaves([given[n] for n in given if self.role_of(n) is Role.TRACED_FIELD])
        arrays, scalars = sum(map(leaves.is_array, traced)), sum(map(leaves.is_scalar, traced))
        # Leaves that are all ints are most likely the axes of a `vmap`.
        is_data = arrays + scalars == len(traced) and not all(isinstance(x, int) for x in traced)
        forgiven: tuple[type[Exception], ...] = (Exception,)
        if is_data:  # `jax.export` and `annotate` put a bare 0.0 where an array belongs.
            forgiven = () if arrays else (AttributeError, IndexError, TypeError)
        try:
            obj.__post_init__()
        except forgiven:
            is_data = False
        if not is_data:
            for name, value in given.items():
                introspection.store(obj, name, value)


def _inherited_field_options(cls: type) -> tuple[dict[str, Option], bool]:
    """Each marked field's option, and `rerun_post_init`. A marking outlasts a new default."""
    options: dict[str, Option] = {}
    rerun, seen = False, set()
    for base in reversed(cls.__mro__):
        for field in vars(base).get("__dataclass_fields__", {}).values():
            if field not in seen and (option := marked_as(field.metadata)):
                options[field.name] = option
            seen.add(field)
        if declaration := vars(base).get(DECLARATION):
            options |= declaration.options
            rerun |= declaration.rerun_post_init
    return options, rerun


def _is_managed(cls: type, name: str) -> bool:
    """Whether a descriptor, not the instance, decides where the field is stored."""
    member = introspection.find_in_mro(cls, name)
    return hasattr(type(member), "__set__") and not isinstance(member, types.MemberDescriptorType)
