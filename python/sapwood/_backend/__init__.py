"""Chooses the backend. The layers above see only `core`, and the policy modules beside it."""

import importlib
import importlib.util
import os
import types
import warnings

from sapwood._backend import policy
from sapwood._backend.interface import Backend
from sapwood._errors import OptionError, SapwoodWarning

_NATIVE = "sapwood._native"
HOW_TO_BUILD = (
    "Install a C++17 compiler and reinstall sapwood with SAPWOOD_REQUIRE_NATIVE=1, "
    "which shows the build's errors."
)


def _python() -> Backend:
    from sapwood._backend import pure

    return pure


def _native() -> Backend:
    module: types.ModuleType = importlib.import_module(_NATIVE)
    module.configure(policy)
    return module


def _choose() -> tuple[Backend, str | None]:
    """The backend and, if it is the Python one, why."""
    wanted = os.environ.get("SAPWOOD_BACKEND", "").strip().lower()
    if wanted not in ("", "native", "python"):
        raise OptionError(f"SAPWOOD_BACKEND is {wanted!r}. Set it to 'native' or 'python'.")
    if wanted == "python":
        return _python(), "SAPWOOD_BACKEND=python is set. Unset it to use the native core."
    if importlib.util.find_spec(_NATIVE) is None:
        reason = f"This copy of sapwood was built without its native core. {HOW_TO_BUILD}"
        if wanted:
            raise ImportError(f"SAPWOOD_BACKEND=native cannot be met. {reason}")
        return _python(), reason
    try:
        return _native(), None
    except ImportError as error:
        reason = f"sapwood's native core is installed, but failed to load: {error}. {HOW_TO_BUILD}"
        if wanted:
            raise ImportError(f"SAPWOOD_BACKEND=native cannot be met. {reason}") from error
        warnings.warn(f"{reason} Using the slower Python backend.", SapwoodWarning, stacklevel=2)
        return _python(), reason


core, why_python = _choose()
name = "python" if why_python else "native"
