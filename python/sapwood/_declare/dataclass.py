"""The public `dataclass` and `field`.

The decorator checks the class and the options, runs the standard decorator, and leaves what it was
told on the class, where `_rules/roles.py` reads it. It then adds methods, and registers the class.
"""

import contextlib
import dataclasses
import difflib
import functools
import inspect
import types
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple, TypeVar, dataclass_transform, overload

from sapwood._declare import hooks, methods, registry
from sapwood._declare.hooks import WrappedMethod
from sapwood._declare.model import mentioned_names
from sapwood._errors import DeclarationError, OptionError, as_names, brief, nearest
from sapwood._rules import classes, constructors, introspection, roles
from sapwood._rules.roles import DECLARATION, DataclassRules, Option, is_sapwood_dataclass
from sapwood._stored import stable
from sapwood._tables import see_through

_Class = TypeVar("_Class", bound=type)
_Value = TypeVar("_Value")

_HELPERS: dict[str, Any] = {
    "replace": methods.replace,
    "to_tuple": methods.to_tuple,
    "from_tuple": classmethod(methods.from_tuple),
}


@overload
def field(
    *, default: _Value, static: bool = ..., transient: bool = ..., **options: Any
) -> _Value: ...
@overload
def field(
    *,
    default_factory: Callable[[], _Value],
    static: bool = ...,
    transient: bool = ...,
    **options: Any,
) -> _Value: ...
@overload
def field(*, static: bool = ..., transient: bool = ..., **options: Any) -> Any: ...
def field(*, static: bool = False, transient: bool = False, **options: Any) -> Any:
    """`dataclasses.field`, with two more options.

    Args:
        static: The value is part of the structure: concrete under `jit`, and a new value compiles
            again. It must be hashable.
        transient: The value is dropped when an instance is rebuilt, and reads as its default.
        **options: Any option of `dataclasses.field`.

    Examples:
        >>> @sw.dataclass
        ... class Grid:
        ...     step: float
        ...     size: int = sw.field(static=True, default=3)
        >>> jax.jit(lambda grid: grid.step * jnp.arange(grid.size))(Grid(0.5)).tolist()
        [0.0, 0.5, 1.0]
    """
    if static and transient:
        raise OptionError("A field cannot be both static and transient. Choose one.")
    marks = {name: True for name, on in (("static", static), ("transient", transient)) if on}
    return dataclasses.field(metadata={**(options.pop("metadata", None) or {}), **marks}, **options)


class _Declaration(NamedTuple):
    """What the decorator was told. The class keeps it, under the name DECLARATION."""

    cls: type
    options: Mapping[str, Option]
    rerun_post_init: bool

    def __reduce__(self) -> Any:
        return _load_declaration, (self.cls, dict(self.options), self.rerun_post_init)


@stable("declaration")
def _load_declaration(cls: type, options: Mapping[str, Option], rerun: bool) -> _Declaration:
    """This runs when cloudpickle carries the class itself."""
    declaration = _Declaration(cls, options, rerun)
    type.__setattr__(cls, DECLARATION, declaration)
    registry.register(cls)
    return declaration


def _refuse_c_state(cls: type) -> None:
    if introspection.has_c_state(cls):
        base = next(base for base in reversed(cls.__mro__) if introspection.has_c_state(base))
        raise DeclarationError(
            f"{cls.__name__} derives from {base.__name__}, whose contents a rebuild would lose. "
            f"Keep the {base.__name__} in a field instead."
        )


@stable("RegisterSubclasses")
class _RegisterSubclasses(WrappedMethod):
    name = "__init_subclass__"

    def __get__(self, obj: Any, cls: type | None = None) -> Any:
        return types.MethodType(self, cls)

    def __call__(self, subclass: Any, /, **options: Any) -> None:
        self.following(None, subclass)(**options)
        _refuse_c_state(subclass)
        registry.register(subclass)


def _check_class(cls: Any, frozen: bool) -> None:
    if not isinstance(cls, type):
        raise DeclarationError(
            f"sapwood.dataclass decorates a class, but was given {brief(cls)}. "
            "Pass its options by keyword."
        )
    _refuse_c_state(cls)
    if classes.is_foreign(cls):
        raise DeclarationError(
            f"{cls.__name__} is already registered with JAX by other code. Remove one of the two."
        )
    if "__dataclass_params__" not in vars(cls):
        for base in cls.__mro__[1:]:
            params = vars(base).get("__dataclass_params__")
            if params and params.frozen != frozen:
                raise DeclarationError(
                    f"{cls.__name__} is {'' if frozen else 'not '}frozen, but its base "
                    f"{base.__name__} is{' not' if frozen else ''}. "
                    f"Declare {cls.__name__} with frozen={params.frozen}."
                )


def _check_same_options(cls: Any, options: dict[str, bool]) -> None:
    """The standard decorator cannot run twice, so a second call can ask for nothing new."""
    defaults = inspect.signature(dataclasses.dataclass).parameters
    for name, value in options.items():
        fallback = "__slots__" in vars(cls) if name == "slots" else value
        current = getattr(cls.__dataclass_params__, name, fallback)
        if value not in (current, defaults[name].default):
            raise OptionError(
                f"{cls.__name__} is already a dataclass with {name}={current}, so {name}={value} "
                "cannot apply. Decorate it once, with all of its options."
            )


def _is_misspelt(cls: type, name: str, fields: Iterable[str]) -> bool:
    """A cache that other code attaches is unknown to the class, so only a near miss can tell."""
    is_near = difflib.get_close_matches(name, list(fields), cutoff=0.75)
    return not name.isidentifier() or (bool(is_near) and name not in mentioned_names(cls))


def _checked_options(cls: type, named: list[tuple[str, Option]]) -> dict[str, Option]:
    fields = {field.name: field for field in introspection.fields_of(cls)}
    for name in _HELPERS.keys() & fields.keys():
        raise OptionError(
            f"{cls.__name__}.{name} cannot be a field: the name is for a method. Rename it."
        )
    earlier = vars(cls).get(DECLARATION)
    options: dict[str, Option] = dict(earlier.options) if earlier else {}
    for name, option in named:
        if name not in fields and (option != "transient" or _is_misspelt(cls, name, fields)):
            hint = " If it is set from outside, annotate it as a ClassVar."
            raise OptionError(
                f"{option}_fields names {name!r}, which is no field of {cls.__name__}."
                f"{nearest(name, fields)}{hint if option == 'transient' else ''}"
            )
        metadata = fields[name].metadata if name in fields else {}
        earlier_option = options.get(name) or roles.marked_as(metadata)
        if earlier_option not in (None, "dynamic", option):
            raise OptionError(f"{cls.__name__}.{name} is both static and transient. Choose one.")
        options[name] = option
    return options


def _check_rerun(cls: Any) -> None:
    hook = getattr(cls, "__post_init__", None)
    try:
        constructors.signature_of(hook or (lambda self: None)).bind(None)
    except TypeError as error:
        raise DeclarationError(
            f"{cls.__name__} has rerun_post_init=True, but a rebuild has no InitVar to give its "
            f"__post_init__ ({error}). Make that a field."
        ) from None


def _repoint_closures(old: type, new: type) -> None:
    """`slots=True` makes a new class, but `super()` and a frozen `__setattr__` name the old one."""
    for _, function in introspection.methods_of(new):
        names, cells = function.__code__.co_freevars, function.__closure__ or ()
        for name, cell in zip(names, cells, strict=True):
            with contextlib.suppress(ValueError):  # The cell's variable has no value yet.
                if name in ("__class__", "cls") and cell.cell_contents is old:
                    cell.cell_contents = new


def _wrap_init(cls: Any, rules: DataclassRules) -> None:
    init = cls.__init__
    unset = tuple(
        name
        for name, field in rules.fields.items()
        if hooks.has_default(field)
        and not (
            introspection.is_generated(init) and (field.init or not hooks.is_given(field.default))
        )
        and name in rules.kept_names
        and name not in rules.managed
    )
    if not (unset or rules.static_names) or init is object.__init__:
        return
    fill_defaults, validate = methods.fill_defaults, methods.validate  # cloudpickle stores these.

    @functools.wraps(init)
    def __init__(self: Any, /, *args: Any, **kwargs: Any) -> None:
        init(self, *args, **kwargs)
        if unset:
            fill_defaults(self, unset)
        if type(self).__init__ is __init__:  # A subclass's constructor may still mend a value.
            validate(self)

    cls.__init__ = __init__


def _add_methods(cls: Any, rules: DataclassRules) -> None:
    for name, helper in _HELPERS.items():
        if not hasattr(cls, name):
            setattr(cls, name, helper)
    for name, method in (("__eq__", methods.equals), ("__hash__", methods.hash_of)):
        if introspection.is_generated(vars(cls).get(name)):
            setattr(cls, name, method)
    if getattr(vars(cls).get("__replace__"), "__module__", None) == "dataclasses":
        cls.__replace__ = methods.replace  # This is what `copy.replace` calls.
    if any(map(rules.is_dropped, rules.declared)):
        methods.allow_for_transients(cls, rules)
    elif hasattr(cls, "__post_init__"):
        methods.forgive_in_repr(cls)
    _wrap_init(cls, rules)


def _commit(declaration: _Declaration) -> None:
    cls = declaration.cls
    if not is_sapwood_dataclass(cls):
        _RegisterSubclasses.install(cls)
    setattr(cls, DECLARATION, declaration)
    _add_methods(cls, DataclassRules(cls))
    hooks.guard_caches(cls)
    for member in introspection.family(cls):
        if not introspection.has_c_state(member):
            registry.register(member)
    registry.reset_family(cls)


def _decorate(
    cls: Any, options: dict[str, bool], named: list[tuple[str, Option]], rerun: bool
) -> Any:
    _check_class(cls, options["frozen"])
    if "__dataclass_params__" in vars(cls):
        _check_same_options(cls, options)
    else:
        written, cls = cls, dataclasses.dataclass(cls, **options)
        if cls is not written:
            _repoint_closures(written, cls)
    earlier = vars(cls).get(DECLARATION)
    rerun = rerun or bool(earlier and earlier.rerun_post_init)
    declaration = _Declaration(cls, _checked_options(cls, named), rerun)
    if rerun:
        _check_rerun(cls)
    if earlier != declaration:
        see_through(functools.partial(_commit, declaration))
    return cls


@overload
def dataclass(
    cls: _Class,
    /,
    *,
    static_fields: str | Iterable[str] = ...,
    transient_fields: str | Iterable[str] = ...,
    rerun_post_init: bool = ...,
    **options: bool,
) -> _Class: ...
@overload
def dataclass(
    cls: None = None,
    /,
    *,
    static_fields: str | Iterable[str] = ...,
    transient_fields: str | Iterable[str] = ...,
    rerun_post_init: bool = ...,
    **options: bool,
) -> Callable[[_Class], _Class]: ...
@dataclass_transform(field_specifiers=(field, dataclasses.field, dataclasses.Field))
def dataclass(
    cls: Any = None,
    /,
    *,
    static_fields: str | Iterable[str] = (),
    transient_fields: str | Iterable[str] = (),
    rerun_post_init: bool = False,
    **options: bool,
) -> Any:
    """`dataclasses.dataclass`, for a class that is also a pytree, as its subclasses will be.

    The leaves are the fields in order, then any undeclared attributes by name. The class gains
    `replace(**changes)`, `to_tuple()` and `from_tuple(values)`, and `==` compares arrays by value.

    Args:
        cls: The class, unless the decorator is called with options only.
        static_fields: Fields that are part of the structure, like `field(static=True)`.
        transient_fields: Fields that a rebuild drops, like `field(transient=True)`, and undeclared
            attributes, such as a cache that other code attaches.
        rerun_post_init: Run `__post_init__` after each rebuild, and recompute every `init=False`
            field. Without it, those that follow the other fields are computed when they are read.
        **options: Any option of `dataclasses.dataclass`.

    Raises:
        OptionError: A name is misspelt, reserved, or given two roles.
        DeclarationError: The class cannot be a pytree, or differs from its base in being frozen.

    Examples:
        >>> @sw.dataclass(frozen=True, static_fields="band")
        ... class Star:
        ...     flux: float
        ...     band: str
        >>> jax.tree.map(lambda flux: 2 * flux, Star(1.5, "g"))
        Star(flux=3.0, band='g')
        >>> Star(1.5, "g").replace(band="r")
        Star(flux=1.5, band='r')
    """
    known = [name for name in inspect.signature(dataclasses.dataclass).parameters if name != "cls"]
    for name in options.keys() - known:
        ours = ["static_fields", "transient_fields", "rerun_post_init"]
        raise DeclarationError(f"dataclass has no option {name!r}.{nearest(name, ours + known)}")
    named: list[tuple[str, Option]] = []
    named += [(name, "static") for name in as_names(static_fields, "static_fields")]
    named += [(name, "transient") for name in as_names(transient_fields, "transient_fields")]
    options.setdefault("frozen", False)
    if cls is None:
        return lambda cls: _decorate(cls, options, named, rerun_post_init)
    return _decorate(cls, options, named, rerun_post_init)
