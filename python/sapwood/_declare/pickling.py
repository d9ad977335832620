"""Makes instances and treedefs pytrees in the process that unpickles them."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any

from sapwood._backend import core, pins
from sapwood._backend.interface import CHILD, Aux, Rule
from sapwood._declare import registry
from sapwood._declare.chain import Chained
from sapwood._declare.field_roles import is_sapwood_dataclass
from sapwood._errors import DeclarationError
from sapwood._stable import stable


def _declaration(cls: type) -> dict[str, Any]:
    """What another process must know to split the class as this one does."""
    opaque = {*map(registry.full_name, tuple(registry.opaque_classes)), *registry.opaque_names}
    found = {"options": registry.inherited_options(cls), "opaque": sorted(opaque)}
    return {name: value for name, value in found.items() if value}


def _is_worker() -> bool:
    import multiprocessing  # too slow to import with the package

    return multiprocessing.parent_process() is not None


def adopt(cls: type, declaration: Mapping[str, Any]) -> registry.Spec | None:
    """Register a class that a pickle names.

    A program's own `register_model` outranks the options in a file that it opens. A worker takes
    them all the same, since its parent may have added them after the class was defined.
    """
    with registry.lock:
        spec = registry.specs.get(cls)
        if spec is None and (is_sapwood_dataclass(cls) or registry.can_register(cls)):
            spec = registry.register(cls)
        if spec and declaration and (not spec.is_declared_here or _is_worker()):
            registry.opaque_names.update(declaration.get("opaque", ()))
            registry.add_options(spec, declaration.get("options", {}) | spec.options())
        return spec


@stable("instance")
def _load_instance(
    cls: type,
    declaration: Mapping[str, Any],
    pinned: dict[Any, Any],
    make: Callable[..., Any],
    args: tuple[Any, ...],
) -> Any:
    adopt(cls, declaration)
    obj = make(*args)
    if pinned:
        pins.pin(obj, pinned)
    return obj


class _Reduce(Chained):
    """Wraps whatever the class would have pickled as."""

    name = "__reduce_ex__"

    def __call__(self, obj: Any, /, *args: Any) -> Any:
        cls = type(obj)
        reduced = self.following(obj, cls)(*args)
        needs_wrapping = cls in registry.specs and not is_sapwood_dataclass(cls)
        if not needs_wrapping or isinstance(reduced, str) or reduced[0] is _load_instance:
            return reduced
        wrapped = (cls, _declaration(cls), pins.by_id.get(id(obj), {}), *reduced[:2])
        return _load_instance, wrapped, *reduced[2:]

    def __reduce__(self) -> Any:
        return _load_reduce_hook, (self.owner, _declaration(self.owner), self.own)


@stable("reduce_hook")
def _load_reduce_hook(cls: type, declaration: Mapping[str, Any], own: Any) -> _Reduce:
    """Runs when cloudpickle carries the class itself, even with no instance."""
    adopt(cls, declaration)
    return _Reduce(cls, own)


def static_values(aux: Aux) -> dict[Any, Any]:
    pairs = zip(aux.layout.names, aux.values, strict=True)
    return {name: value for name, value in pairs if value is not CHILD}


def aux_from(spec: registry.Spec, names: Iterable[Any], statics: Mapping[Any, Any]) -> Aux:
    """The aux data for a stored split, which rebuilds whole even if the class has since changed."""
    names, rules = tuple(names), []
    for name in names:
        rule = spec.roles.of(name).rule
        rules.append(Rule.STATIC if rule is None else rule)
    values = tuple(statics.get(name, CHILD) for name in names)
    return core.make_aux(spec.layout(names, rules), values)


@stable("aux")
def _load_aux(
    cls: type, declaration: Mapping[str, Any], names: tuple[Any, ...], statics: dict[Any, Any]
) -> Aux:
    spec = adopt(cls, declaration)
    if spec is None:
        reason = registry.why_not_registrable(cls) or "another library has registered it"
        raise DeclarationError(
            f"A stored treedef needs sapwood to register {cls.__name__}, but {reason}. "
            "Load the treedef before that happens."
        )
    return aux_from(spec, names, statics)


def _reduce_aux(aux: Aux) -> Any:
    cls = aux.layout.cls
    return _load_aux, (cls, _declaration(cls), aux.layout.names, static_values(aux))


def _on_registration(spec: registry.Spec) -> None:
    if not is_sapwood_dataclass(spec.cls):  # those register themselves on import
        _Reduce.install(spec.cls)


registry.Spec.aux_reducer = _reduce_aux
registry.observers.append(_on_registration)
