"""Chooses the backend, which does the work of each call: flatten, unflatten and dispatch.

There are two: the native core, built from `csrc/`, and its twin in `pure/`. `interface` is the
contract that both keep, and `callbacks` is what the native core needs from Python. The layers above
import only from this module, and never learn which one it is.
"""

import functools
import importlib
import importlib.util
import os
import warnings

from jax.tree_util import register_pytree_node

from sapwood import _compat
from sapwood._backend import callbacks
from sapwood._backend.interface import (
    CHILD,
    AttributeOrder,
    Aux,
    Backend,
    Buffer,
    Hooks,
    Layout,
    Plan,
    agrees_with_jax,
    checked_plan,
)
from sapwood._errors import OptionError, SapwoodWarning

__all__ = [
    "CHILD",
    "AttributeOrder",
    "Aux",
    "Buffer",
    "Hooks",
    "Layout",
    "Plan",
    "agrees_with_jax",
    "core",
    "flatten_node",
    "plan_for",
]

_NATIVE = "sapwood._native"
_ADVICE = (
    "Install a C++17 compiler and reinstall sapwood with SAPWOOD_REQUIRE_NATIVE=1, "
    "which shows the build's errors."
)


def _choose() -> tuple[Backend, str | None]:
    """The backend and, if it is the Python one, why."""
    wanted = os.environ.get("SAPWOOD_BACKEND", "").strip().lower()
    if wanted not in ("", "native", "python"):
        raise OptionError(f"SAPWOOD_BACKEND is {wanted!r}. Set it to 'native' or 'python'.")
    failure = None
    if wanted == "python":
        reason = "SAPWOOD_BACKEND=python is set. Unset it to use the native core."
    elif importlib.util.find_spec(_NATIVE) is None:
        reason = f"This copy of sapwood was built without its native core. {_ADVICE}"
    else:
        try:
            native = importlib.import_module(_NATIVE)
            native.configure(callbacks)
            native.prove_layout(type("Probe", (), {}))
            if children := getattr(native, "Children", None):
                # `flatten_one_level` hands this sequence to the user, where a tuple is expected.
                register_pytree_node(children, lambda items: (items, None), lambda _, xs: tuple(xs))
            return native, None
        except ImportError as error:
            failure = error
        reason = f"sapwood's native core is installed, but failed to load: {failure}. {_ADVICE}"
    if wanted == "native":
        raise ImportError(f"SAPWOOD_BACKEND=native cannot be met. {reason}") from failure
    if failure:
        warnings.warn(f"{reason} Using the slower Python backend.", SapwoodWarning, stacklevel=2)
    from sapwood._backend import pure as twin  # It is not worth importing unless it is used.

    return twin, reason


core, why_python = _choose()
name = "python" if why_python else "native"
plan_for = _compat.own_flatten(functools.partial(checked_plan, core))
flatten_node = _compat.own_flatten(core.flatten)
