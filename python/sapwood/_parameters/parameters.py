"""The public `Parameters` class.

It reads the user's patterns once, and keeps a plan of the model's structure. `ravel` and `unravel`
then take a short path for a NumPy vector, and leave everything else to the rest of the package.
"""

import functools
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, Generic, TypeVar

import jax.numpy as jnp
import numpy as np

from sapwood import _compat
from sapwood._errors import (
    LeafError,
    OptionError,
    StructureError,
    as_names,
    as_sharing,
    by_pattern,
    type_name,
    warn,
)
from sapwood._parameters import constants, estimates, labels, spreading, starts, vetting
from sapwood._parameters.bounds import UNBOUNDED, Bounds, as_pairs
from sapwood._parameters.choices import Choices, Request
from sapwood._parameters.formulas import Formulas
from sapwood._parameters.gathering import Gatherer
from sapwood._parameters.numbering import Array
from sapwood._parameters.report import Report, report_of
from sapwood._parameters.scattering import Scatterer
from sapwood._parameters.transform import Transform
from sapwood._paths import rebuilding
from sapwood._paths.cursor import Cursor
from sapwood._replay import recipes
from sapwood._rules import classes, contents
from sapwood._rules.leaves import epsilon, unshared
from sapwood._stored import stable

_Model = TypeVar("_Model")
_FLOAT64 = np.dtype(np.float64)


class Parameters(Generic[_Model]):
    """The numbers of a model as one real vector, for optimizers and samplers.

    Patterns may reach into arrays, as in `weights[2]`. A complex number takes two entries, `.real`
    and `.imag`. Bools and random keys are always fixed. Later edits to `model` are not seen.

    Args:
        model: Any pytree. It gives the structure, the starting values and the fixed ones.
        free: Patterns for the numbers that vary. One that a constructor fixes must be named.
        fixed: Patterns for numbers that do not, even if `free` covers them.
        tied: For each follower pattern, the path of the leader that it copies, or a function of the
            model that computes it. Wildcards on both sides pair up, and subtrees pair by name.
        bounds: For each pattern, `(low, high)`. `None` is no bound. A follower's bounds narrow
            those of its leader.
        shared: Whether a part at several paths is one set of parameters, named by its first path,
            or one for each path. Left out, a mutable part is one, and a frozen one is refused.

    Attributes:
        size: The length of the vector.

    Examples:
        >>> model = {"a": {"flux": 1.0, "z": 0.5}, "b": {"flux": 2.0, "z": 0.5}}
        >>> parameters = sw.Parameters(model, fixed="a.flux", tied={"b.z": "a.z"})
        >>> parameters.names
        ['a.z', 'b.flux']
        >>> parameters.unravel(np.array([0.7, 3.0]))
        {'a': {'flux': 1.0, 'z': 0.7}, 'b': {'flux': 3.0, 'z': 0.7}}
    """

    def __init__(
        self,
        model: _Model,
        free: str | Iterable[str] = "**",
        fixed: str | Iterable[str] = (),
        tied: Mapping[str, str | Callable[[_Model], Any]] | None = None,
        *,
        bounds: Mapping[str, tuple[Any, Any]] | None = None,
        shared: bool | None = None,
    ) -> None:
        names = as_names(free, "free"), as_names(fixed, "fixed")
        ties = dict(by_pattern({} if tied is None else tied, "tied="))
        root, request = (
            Cursor(model),
            Request(*names, ties, as_pairs(bounds), as_sharing(shared), frees_constants=False),
        )
        vetting.vet_parts(root)
        root = Cursor(starts.with_float_starts(Cursor(model), request))
        self._set_up(_snapshot(root, shared), request)
        vetting.refuse_what_may_be_one(root, self._choices, shared)
        self._choices.refuse_what_is_undecided()
        for doubt in self._choices.doubts:
            warn(doubt)

    def _set_up(self, model: _Model, request: Request) -> None:
        """Loading a pickle does only this, so that each worker does not repeat the warnings."""
        self._model, self._request = model, request
        choices = self._choices = Choices(model, request)
        vetting.refuse_what_a_vector_would_lose(choices)
        numbering = choices.numbering
        self.size: int = choices.free.size
        self._shape = (self.size,)
        self._labels = labels.Labels(choices)
        self._gatherer, self._scatterer = Gatherer(numbering, choices.is_free), Scatterer(choices)
        self._plan = self._gatherer.plan
        self._rebuild = rebuilding.rebuilder(numbering.root, self._plan.rebuild, numbering.repeats)
        self._formulas = None
        if choices.computed:
            self._formulas = Formulas(choices, self._scatterer, self._rebuild)
        if request.bounds:
            _ = self._bounds  # Reading them checks them.

    @functools.cached_property
    def _bounds(self) -> Bounds:
        computed_start = self._formulas.start if self._formulas else None
        return Bounds(self._choices, self._request.bounds, computed_start)

    @property
    def names(self) -> list[str]:
        """The path of each entry of the vector."""
        return self._labels.names.copy()

    @property
    def bounds(self) -> Array:
        """The low and the high bound of each entry, in the shape `(size, 2)`, with infinities.

        They are for a solver to keep. `unravel` neither checks nor clips its vector.
        """
        return self._bounds.of_entries.copy()

    def ravel(self, model: _Model | None = None) -> Any:
        """The vector of `model`, or of the original one. A stacked model gives one row each.

        It is a float64 NumPy array, unless a free leaf is traced or all of them are JAX arrays.

        Examples:
            >>> sw.Parameters({"centre": (0.0, 1.0), "mass": 2.0}).ravel()
            array([0., 1., 2.])
        """
        if model is None:
            model = self._model
        try:
            gathered = self._plan.gather(model)
        except LeafError:  # It has a unit or a mask, which does no harm in a fixed leaf.
            gathered = None
        if gathered is not None and (
            len(gathered) == 1 or self._gatherer.complete(gathered[0], gathered[1:])
        ):
            return gathered[0]
        try:
            return self._gatherer.in_full(model)
        except StructureError:
            # Its starts may be ints, or one of the classes may have turned out to have a cache.
            again = _load(self._model, *self.__reduce__()[1][1:])
            if again.names != self.names:
                raise
            return again._gatherer.in_full(starts.with_floats_as_in(Cursor(self._model), model))

    def unravel(self, vector: Any) -> _Model:
        """The model with these values. Leading axes give a stacked model.

        A NumPy vector gives Python floats and NumPy arrays, without any JAX call. A JAX array
        gives JAX arrays, and can be differentiated through. A mapping, a series or a table is read
        by its labels, which must be exactly `names`.

        Examples:
            >>> parameters = sw.Parameters({"mass": 2.0, "width": 1.0})
            >>> jax.grad(lambda v: parameters.unravel(v)["mass"] ** 2)(jnp.ones(2)).tolist()
            [2.0, 0.0]
        """
        if type(vector) is np.ndarray and vector.dtype is _FLOAT64 and vector.shape == self._shape:
            if self._scatterer.is_direct:
                return self._rebuild(vector.tolist())  # type: ignore[no-any-return]
        else:
            vector = self._labels.as_vector(vector, "unravel")
        if self._formulas:
            vector = self._formulas.extended(vector)
        return self._rebuild(self._scatterer.leaves(vector))  # type: ignore[no-any-return]

    def fill(self, values: Mapping[str, Any], default: Any) -> Array:
        """An entry for each free number, in the vector's order: step sizes, scales and the like.

        Later patterns win. A value is broadcast over what its pattern matches, and one for a
        follower goes to its leader. `default` is a whole vector, or what each entry gets. If that
        is a tuple, as SciPy's bounds are, each entry is one.

        Examples:
            >>> parameters = sw.Parameters({"centre": 0.0, "width": 1.0})
            >>> parameters.fill({"width": (0, 5)}, default=(-np.inf, np.inf)).tolist()
            [[-inf, inf], [0.0, 5.0]]
            >>> parameters.fill({"centre": 0.5}, default=parameters.ravel())
            array([0.5, 1. ])
        """
        labelled = labels.columns_of(default)
        if labelled and not set(labelled[0]).isdisjoint(self._labels.names):
            default = self._labels.as_vector(default, "fill")
        return spreading.fill(self._choices, values, default)

    def unconstrained(self) -> "Parameters[_Model]":
        """A `Parameters` with the same names, whose vector may be anything.

        Its `unravel` always lands inside the bounds, and its `ravel` is the inverse. Its entries
        are not the model's values, so read those from its `unravel` or its `report`.

        Examples:
            >>> anywhere = sw.Parameters({"share": 0.5}, bounds={"share": (0, 1)}).unconstrained()
            >>> anywhere.unravel(np.array([1000.0]))
            {'share': 1.0}
        """
        return _Unconstrained(self)

    def log_jacobian(self, vector: Any) -> Any:
        """What a sampler of this vector adds to the model's log density.

        It is zero, unless this `Parameters` comes from `unconstrained`. Leading axes are kept.

        Examples:
            >>> anywhere = sw.Parameters({"share": 0.5}, bounds={"share": (0, 1)}).unconstrained()
            >>> print(np.exp(anywhere.log_jacobian(np.zeros(1))).round(6))
            0.25
        """
        vector = self._labels.as_vector(vector, "log_jacobian")
        return (np if type(vector) is np.ndarray else jnp).zeros(vector.shape[:-1])[()]

    def to_dict(self, vector: Any) -> dict[str, Any]:
        """Each name with its entry, or with its column if the vector has leading axes.

        The values are Python floats or NumPy arrays, unless the vector is traced. pandas and ArviZ
        take the result as it is, and so does `unravel`.

        Examples:
            >>> sw.Parameters({"centre": (0.0, 1.0)}).to_dict([2.0, 3.0])
            {'centre[0]': 2.0, 'centre[1]': 3.0}
        """
        return self._labels.by_name(self._labels.as_vector(vector, "to_dict"))

    def report(self, vector: Any, covariance: Any = None) -> Report:
        """A table of every free, tied, fixed and derived number, with its error.

        It prints as text, shows as HTML in a notebook, and is a mapping from names to rows. A row
        has a `name`, a `role`, a `value`, an `error`, an `interval` and `on_bound`.

        Args:
            vector: The best fit. Or a chain, with leading axes: the rows then have its median, its
                standard deviation, and the interval from its 16th to its 84th percentile.
            covariance: That of the best fit's entries, which is propagated to first order. Without
                it the errors are `None`.

        Examples:
            >>> tied = {"weak": lambda m: m["strong"] / 3}
            >>> parameters = sw.Parameters({"strong": 1.0, "weak": 0.0}, tied=tied)
            >>> parameters.report([6.0], covariance=[[0.09]])
            name    role  value  error  note
            strong  free  6.00   0.30
            weak    tied  2.00   0.10   computed
            1 free, 1 tied, 0 fixed, 0 derived. Errors are from the covariance.
        """
        vector = self._labels.as_vector(vector, "report")
        leaves = (cursor.value for cursor in self._choices.numbering.cursors)
        if any(isinstance(each, _compat.Tracer) for each in (vector, covariance, *leaves)):
            raise LeafError("report needs concrete numbers. Call it outside jit, grad and vmap.")
        if covariance is not None:
            if vector.ndim > 1:
                raise OptionError(
                    f"report was given a chain of the shape {vector.shape}, and a covariance. A "
                    "chain has errors of its own, so pass it alone, or pass one vector."
                )
            covariance = estimates.as_covariance(covariance, self._labels, self._choices)
        return self._report(labels.on_the_host(vector), covariance)

    def _report(self, vector: Array, covariance: Array | None) -> Report:
        formulas = self._formulas
        fit = estimates.Fit(
            self._choices,
            formulas.extended if formulas else lambda values: values,
            self._scatterer.leaves,
            self._bounds,
            formulas.epsilon if formulas else epsilon(float),
        )
        if vector.ndim > 1:
            made = estimates.of_chain(fit, vector)
            count = math.prod(vector.shape[:-1])
            basis = f"Medians and standard deviations of {count:,} samples."
        else:
            made = estimates.of_point(fit, vector, covariance)
            basis = "" if covariance is None else "Errors are from the covariance."
        basis += constants.left_out(self._choices.numbering.root)
        return report_of(self._choices, self._bounds, made, basis)

    def __repr__(self) -> str:
        return f"Parameters({type_name(self._model)}, {self.size} free: {self._labels})"

    def __reduce__(self) -> Any:
        later = self._request._asdict()
        return _load, (self._model, later.pop("free"), later.pop("fixed"), later.pop("tied"), later)


class _Unconstrained(Parameters[_Model]):
    """It shares everything with the bounded one, and transforms each vector on its way."""

    def __init__(self, bounded: Parameters[_Model]) -> None:
        vars(self).update(vars(bounded))
        self._bounded, self._transform = bounded, Transform(bounded._choices, bounded._bounds)

    @property
    def bounds(self) -> Array:
        return np.full((self.size, 2), UNBOUNDED)

    def ravel(self, model: _Model | None = None) -> Any:
        return self._transform.unbounded(self._bounded.ravel(model), is_start=model is None)

    def unravel(self, vector: Any) -> _Model:
        vector = self._labels.as_vector(vector, "unravel")
        return self._bounded.unravel(self._transform.bounded(vector))

    def unconstrained(self) -> Parameters[_Model]:
        return self

    def log_jacobian(self, vector: Any) -> Any:
        return self._transform.log_jacobian(self._labels.as_vector(vector, "log_jacobian"))

    def _report(self, vector: Array, covariance: Array | None) -> Report:
        if covariance is not None:
            slopes = self._transform.slopes(vector)
            with np.errstate(invalid="ignore"):  # On a bound, a zero slope may meet an infinity.
                covariance = covariance * np.outer(slopes, slopes)
        return self._bounded._report(self._transform.bounded(vector), covariance)

    def __repr__(self) -> str:
        return f"{self._bounded!r}.unconstrained()"

    def __reduce__(self) -> Any:
        return _load_unconstrained, (self._bounded,)


def _snapshot(root: Cursor, shared: bool | None) -> Any:
    """A copy that later edits cannot reach."""
    repeats = rebuilding.repeats_in(root, rebuilding.what_is_joined(shared))
    leaves = [unshared(cursor.value) for cursor in rebuilding.distinct_leaves(root, repeats)]
    return rebuilding.rebuilder(root, _compat.structure(root.value).unflatten, repeats)(leaves)


@stable("parameters")
def _load(
    model: Any,
    free: Sequence[str],
    fixed: Sequence[str],
    tied: Mapping[str, Any],
    later: Mapping[str, Any] | None = None,
) -> Any:
    """`later` has the other fields of the request. The first release did not store it."""
    later = later or {"bounds": {}, "shared": None, "may_pair_by_position": True}
    if "frees_constants" not in later:  # A release stored it, and its vector must stay as it was.
        later = {**later, "shared": None if later["shared"] else False}
        for value in contents.everything_below(model):
            if type(value) in classes.registered:
                recipes.keep_all(value)
    parameters = object.__new__(Parameters)
    parameters._set_up(model, Request(tuple(free), tuple(fixed), tied, **later))
    return parameters


@stable("unconstrained")
def _load_unconstrained(bounded: Parameters[_Model]) -> Parameters[_Model]:
    return bounded.unconstrained()
