"""Prints, as JSON, what becomes of each of autogalaxy's profiles. The argument is `derived=`.

A profile is right if `unravel` of a changed vector gives the attributes that its own constructor
gives for the same arguments, and if the vector holds nothing but those arguments.
"""

import inspect
import json
import sys
import warnings

import autogalaxy as ag
import numpy as np

import sapwood as sw


def profile_classes():
    for module in ("lp", "mp", "lmp", "lp_linear"):
        for name, cls in vars(getattr(ag, module)).items():
            if inspect.isclass(cls) and name != "MGEDecomposer":  # That one is a tool.
                yield f"{module}.{name}", cls


def arguments(cls, scale):
    """The defaults, with each float moved, and an int for each argument that has no default."""
    given = {}
    for name, parameter in inspect.signature(cls).parameters.items():
        default = parameter.default
        if isinstance(default, float):
            given[name] = (default or 0.1) * scale
        elif isinstance(default, tuple):
            given[name] = tuple((each or 0.1) * scale for each in default)
        elif default is parameter.empty and parameter.annotation in (int, "int"):
            given[name] = 2
    return given


def numbers(value):
    """The floats that a value holds, through containers and parts."""
    if isinstance(value, float | np.ndarray):
        return list(np.ravel(value))
    if isinstance(value, tuple | list):
        return [number for item in value for number in numbers(item)]
    return numbers(list(vars(value).values())) if type(value).__module__.startswith("autog") else []


def is_right(cls, profile):
    parameters, changed = sw.Parameters(profile), arguments(cls, 0.9)
    names = inspect.signature(cls).parameters
    if any(path.split(".")[0].split("[")[0].lstrip("_") not in names for path in parameters.names):
        return False
    stored = {name if name in vars(profile) else f"_{name}": changed[name] for name in changed}
    if not stored.keys() <= vars(profile).keys():
        return False
    actual, expected = (
        parameters.unravel(parameters.ravel(sw.update(profile, stored))),
        cls(**changed),
    )
    return all(
        np.allclose(numbers(getattr(actual, name)), numbers(value), rtol=1e-9, equal_nan=True)
        for name, value in vars(expected).items()
    )


def verdict(cls, derived):
    profile = cls(**arguments(cls, 1.0))
    with warnings.catch_warnings(action="error", category=sw.SapwoodWarning):
        try:
            return (
                "right" if is_right(cls, sw.register_model(profile, derived=derived)) else "wrong"
            )
        except sw.SapwoodWarning as warning:
            return "warned" if cls.__name__ in str(warning) else str(warning)
        except sw.DeclarationError as error:
            return "refused" if cls.__name__ in str(error) else str(error)


if __name__ == "__main__":
    print(
        json.dumps({name: verdict(cls, sys.argv[1] == "True") for name, cls in profile_classes()})
    )
