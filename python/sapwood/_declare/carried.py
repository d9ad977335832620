"""What a pickle carries about a class, so that another process splits it as this one does.

The result is a dict, and a stored format that `docs/stored-data.md` specifies. It says only what
concerns this class: loading one pickle must not change how other classes are split.
"""

import contextlib
import copy
import functools
import pickle
from collections.abc import Iterable, Iterator
from typing import Any

from sapwood._replay.running import is_empty
from sapwood._rules import classes, contents, introspection, leaves
from sapwood._rules.roles import Factory

_EMPTY = (dict, list, set, tuple)


def _portable(factory: Factory) -> Factory | None:
    """A lambda cannot be pickled, but the empty value that it usually makes can."""
    with contextlib.suppress(pickle.PicklingError, AttributeError, TypeError):
        pickle.dumps(factory)
        return factory
    value = factory()
    is_simple = type(value) in leaves.ATOMS or (is_empty(value) and type(value) in _EMPTY)
    return functools.partial(copy.copy, value) if is_simple else None


def _opaque_among(values: Iterable[Any]) -> Iterator[str]:
    """The names given in `opaque=` that apply to anything in these values. Parts tell their own."""
    seen, pending = {}, list(values) if classes.opaque_classes else []
    while pending:
        value = pending.pop()
        cls = type(value)
        if leaves.is_plain_data(value) or id(value) in seen or cls in classes.registered:
            continue
        seen[id(value)] = value
        if bases := classes.opaque_classes.intersection(cls.__mro__):
            yield from map(introspection.full_name, bases)
        else:
            pending += contents.compared_contents(value) or ()


def options_of(cls: type, held: Iterable[Any] = ()) -> dict[str, Any]:
    """`held` has the values that the instance or the treedef holds."""
    told, registration = classes.told_of(cls), classes.registered.get(cls)
    factories = {name: _portable(factory) for name, factory in told.factories.items()}
    entries = {
        "options": told.options,
        "opaque": sorted({*classes.opaque_names_in(cls), *_opaque_among(held)}),
        **classes.carried_findings(cls),
        "caches": sorted(classes.findings_of(cls).caches & told.derived),
        "replays": True,
        "factories": {name: factory for name, factory in factories.items() if factory},
        "named": classes.must_be_named(cls),
        "built_per_sample": registration and registration.is_built_per_sample,
    }
    return {name: value for name, value in entries.items() if value}
