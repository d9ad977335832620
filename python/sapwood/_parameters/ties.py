"""Works out, for each number of a model, which number it copies.

It turns the entries of `Parameters(tied=...)` into one array of indices, with chains of ties
followed to their ends, and refuses ties that do not fit or that form a cycle. What a function
computes gets indices of its own, after the model's, and its followers copy those.
"""

from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import jax
import numpy as np

from sapwood._errors import LeafError, PathError, StructureError, brief, first_line
from sapwood._parameters import pairing
from sapwood._parameters.numbering import Indices, LeafType, Numbering
from sapwood._parameters.places import Match, Numbers, Places, numbers_of
from sapwood._paths import patterns
from sapwood._paths.cursor import Cursor
from sapwood._rules import leaves
from sapwood._rules.diagnosis import show
from sapwood._steps import Step

_MOST_LINKS = 12  # An error names this many numbers of a cycle.


class Tie(NamedTuple):
    pattern: object
    followers: list[Match]
    leader: Any  # This is a pattern or a function.


class Computed(NamedTuple):
    """A function that leads some numbers."""

    function: Callable[[Any], Any]
    follower: pairing.Side  # The result must fit this. Any other follower has the same form.
    parts: list[Numbers]  # These are the numbers of each of that follower's leaves.
    span: slice  # The result's numbers have these indices.

    def numbers(self, model: Any, xp: Any) -> Any:
        """What the function gives for one model, as a flat array of real numbers."""
        label = self.follower.label
        try:
            value = self.function(model)
        except jax.errors.UnexpectedTracerError as error:
            raise LeafError(
                f"The function for {label} uses a value from a transform that has ended. Put that "
                "value in the model, name it in fixed=, and read it from there."
            ) from error
        except jax.errors.JAXTypeError as error:
            raise LeafError(
                f"The function for {label} cannot take tracers ({first_line(error)}). Write it "
                "with jax.numpy, and jnp.where for a branch, or give unravel a NumPy vector."
            ) from error
        except Exception as error:
            error.add_note(f"This is the function that {label} is tied to.")
            raise
        if self.follower.keys == [()]:
            return _fitted(value, label, self.parts[0], xp)
        is_rows = leaves.is_array(value) and value.ndim
        root = Cursor(list(value) if is_rows else value, Step("", "result"))
        offered = [leaf for leaf in root.leaves() if LeafType.of(leaf.value)]
        leader = pairing.Side.of(root, offered)._replace(label="its function")
        values = (offered[position].value for position in pairing.by_name(self.follower, leader))
        triples = zip(values, self.follower.labels, self.parts, strict=True)
        return xp.concatenate([_fitted(*each, xp) for each in triples])


def _fitted(value: Any, label: str, numbers: Numbers, xp: Any) -> Any:
    if leaves.is_array_subclass(value):
        leaves.require_bare(value, f"The value computed for {label}", "a vector")
    is_numbers = leaves.is_numeric(value) or isinstance(value, tuple | list)
    array = xp.asarray(value) if is_numbers else None
    if array is None or array.dtype.kind in ("OSU" if numbers.is_complex else "OSUc"):
        raise LeafError(
            f"The function for {label} gave {show(value)}. It must return a "
            f"{'number' if numbers.is_complex else 'real number'}, or an array of them."
        )
    if array.shape != numbers.shape:
        if array.shape:
            raise StructureError(
                f"The function for {label} gave the shape {array.shape}. It must return the shape "
                f"{numbers.shape}{' or a scalar' if numbers.shape else ''}."
            )
        array = xp.broadcast_to(array, numbers.shape)
    return (xp.stack([array.real, array.imag], axis=-1) if numbers.is_complex else array).ravel()


def resolve(
    places: Places, ties: Iterable[Tie], may_pair_by_position: bool, refusals: list[Exception]
) -> tuple[Indices, list[Computed]]:
    """For each number, its ultimate leader, or itself if it follows none; and the functions."""
    total = count = places.numbering.total
    leader_of, computed = np.arange(total), []
    for tie in ties:
        if not callable(tie.leader):
            for followers, leaders in _copies(places, tie, may_pair_by_position, refusals):
                is_other = followers != leaders  # A shared part may lie on both sides.
                leader_of[followers[is_other]] = leaders[is_other]
            continue
        for alike in _of_one_form(tie.followers):
            span = slice(count, count := count + alike[0].indices.size)
            side = pairing.Side.of(alike[0].cursor, alike[0].leaves)
            computed.append(Computed(tie.leader, side, list(alike[0].leaves.values()), span))
            leader_of[numbers_of(alike)] = np.tile(np.arange(span.start, span.stop), len(alike))
    source = _follow_chains(places.numbering, np.append(leader_of, np.arange(total, count)))
    # A later tie may have taken all of a function's followers.
    is_used = np.zeros(count, bool)
    is_used[source[:total]] = True
    return source, [each for each in computed if is_used[each.span].any()]


def _of_one_form(matches: list[Match]) -> Iterable[list[Match]]:
    groups: dict[object, list[Match]] = {}
    for match in matches:
        skipped = len(match.cursor.path)
        form = [(c.path[skipped:], n.shape, n.is_complex) for c, n in match.leaves.items()]
        groups.setdefault(tuple(form), []).append(match)
    return groups.values()


def _copies(
    places: Places, tie: Tie, may_pair_by_position: bool, refusals: list[Exception]
) -> Iterator[tuple[Indices, Indices]]:
    """The indices of each following leaf, and of what it copies, in one shape."""
    if not isinstance(tie.leader, str | int):
        raise PathError(
            f"{tie.pattern!r} is tied to {brief(tie.leader)}. Give the path of its leader, or a "
            "function of the model. To hold it at a value, set that in the model and use fixed=."
        )
    words = f"{tie.pattern!r}: {tie.leader!r}"
    try:
        offered = places.find_some(tie.leader)
    except PathError as error:
        if not any(patterns.derived_matches(places.root, patterns.parse(tie.leader))):
            raise
        fix = f"Or follow it with a function: lambda m: sapwood.get(m, {tie.leader!r})."
        raise PathError(f"{error} {fix}") from None
    leaders = pairing.leaders_for(places.root, tie.followers, offered, words, refusals)
    # A pattern may take in the leader along with its followers, as "*.sigma" does.
    pairs = [pair for pair in zip(tie.followers, leaders, strict=True) if not _is_same(*pair)]
    if not pairs:
        raise StructureError(f"{tie.pattern!r} is tied to itself, a cycle. Remove the tie.")
    for follower, leader in pairs:
        sides = [pairing.Side.of(each.cursor, each.leaves) for each in (follower, leader)]
        order = pairing.by_name(sides[0], sides[1], may_pair_by_position)
        candidates = list(leader.leaves.items())
        for (cursor, numbers), position in zip(follower.leaves.items(), order, strict=True):
            leaf, leading = candidates[position]
            is_spread = not leading.shape and leading.is_complex == numbers.is_complex
            if not is_spread and leading.indices.shape != numbers.indices.shape:
                raise StructureError(
                    f"Cannot make the tie {words}: {cursor.label} is {_form(numbers)}, and "
                    f"{leaf.label} is {_form(leading)}. A leader must have its follower's shape or "
                    "be a scalar, and both must be real or both complex."
                )
            yield numbers.indices, np.broadcast_to(leading.indices, numbers.indices.shape)


def _form(numbers: Numbers) -> str:
    return f"{'complex' if numbers.is_complex else 'real'} with the shape {numbers.shape}"


def _is_same(first: Match, second: Match) -> bool:
    return first.cursor is second.cursor and np.array_equal(first.indices, second.indices)


def _follow_chains(numbering: Numbering, leader_of: Indices) -> Indices:
    followers = np.flatnonzero(leader_of != np.arange(leader_of.size))
    source = leader_of.copy()
    for _ in range(len(followers).bit_length()):  # Each round doubles the distance covered.
        source[followers] = source[source[followers]]
    ends = source[followers]
    for start in ends[leader_of[ends] != ends][:1]:
        cycle = [start]
        while (following := leader_of[cycle[-1]]) != start:
            cycle.append(following)
        raise cycle_error(numbering.name, cycle)
    return source


def cycle_error(name_of: Callable[[Any], str], cycle: list[Any]) -> StructureError:
    names = list(map(name_of, cycle[:_MOST_LINKS]))
    chain = " -> ".join([*names, *(["..."] if cycle[_MOST_LINKS:] else []), names[0]])
    return StructureError(f"The ties form a cycle: {chain}. Remove one, so that a leader is left.")
