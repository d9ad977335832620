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


def parameters_of(cls):
    """Those of the nearest constructor that does more than pass its arguments on."""
    signatures = (inspect.signature(base).parameters for base in cls.__mro__)
    return next(each for each in signatures if list(each) != ["args", "kwargs"])


def needs_data(cls):
    """A few classes take a map or another profile, for which there is no default."""
    parameters = parameters_of(cls)
    required = {name for name, each in parameters.items() if each.default is each.empty}
    return bool(required - {"args", "kwargs", *arguments(cls, 1.0)})


def profile_classes():
    for module in ("lp", "mp", "lmp", "lp_linear"):
        for name, cls in vars(getattr(ag, module)).items():
            if inspect.isclass(cls) and not needs_data(cls):
                yield f"{module}.{name}", cls


def arguments(cls, scale):
    """The defaults, with each float moved, and an int for each argument that has no default."""
    given = {}
    for name, parameter in parameters_of(cls).items():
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
    names = parameters_of(cls)
    if any(path.split(".")[0].split("[")[0].lstrip("_") not in names for path in parameters.names):
        return False
    stored = {name if name in vars(profile) else f"_{name}": changed[name] for name in changed}
    if not stored.keys() <= vars(profile).keys():
        return False
    # An optional argument that the constructor has filled in counts as given.
    filled = {name: vars(profile).get(name) for name in names if names[name].default is None}
    actual = parameters.unravel(parameters.ravel(sw.update(profile, stored)))
    expected = cls(**changed, **filled)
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
