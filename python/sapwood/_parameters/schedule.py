"""Finds an order for the functions that lead ties, so that each runs after those that it reads.

A function is any Python code, so what it reads has to be found out. On the host, `by_trial` moves
the numbers that are not yet computed, and sees which results change. Under a trace, `by_reads` is
told by the traced program. Functions are known here by their positions in a list.
"""

from collections.abc import Callable, Sequence

import numpy as np

from sapwood._parameters.numbering import Array

Outcome = Array | Exception
Attempt = Callable[[list[int], Array], list[Outcome]]
"""It runs some functions on the model that has these values for all the computed numbers."""


class Cycle(Exception):
    """Its arguments are functions, of which each reads the next, and the last the first."""


class Failure(Exception):
    """Its argument is a function that fails whatever the others give. The cause says how."""


def _moves(values: Array) -> list[Array]:
    """The values moved a little, and far in each direction, which gets past a `max` or a `min`."""
    uneven = np.random.default_rng(0).uniform(0.1, 0.3, values.size)
    far = 1e4 * uneven * (1 + abs(values))
    return [values + uneven * (abs(values) + (values == 0)), far, -far]


def _varies(outcomes: Sequence[Outcome]) -> bool:
    """A failure proves nothing: a constructor may reject a number that the result ignores."""
    return len({each.tobytes() for each in outcomes if not isinstance(each, Exception)}) > 1


def _cycle_from(start: int, next_of: Callable[[int], int]) -> Cycle:
    chain = [start]
    while (following := next_of(chain[-1])) not in chain:
        chain.append(following)
    return Cycle(*chain[chain.index(following) :])


def by_trial(attempt: Attempt, spans: list[slice], values: Array) -> list[list[int]]:
    """Stages of functions that read only earlier stages. It writes their results into `values`."""
    stages: list[list[int]] = []
    pending, moves = list(range(len(spans))), _moves(values)

    def trials(functions: list[int], moved: list[int]) -> dict[int, Sequence[Outcome]]:
        is_moved = np.zeros(values.size, bool)
        for function in moved:
            is_moved[spans[function]] = True
        variants = [values, *(np.where(is_moved, move, values) for move in moves)]
        outcomes = zip(*(attempt(functions, variant) for variant in variants), strict=True)
        return dict(zip(functions, outcomes, strict=True))

    def first_read(function: int) -> int:
        for count in range(len(pending) + 1):
            if _varies(trials([function], pending[:count])[function]):
                if not count:  # Nothing was moved, so the function is not pure.
                    break
                return pending[count - 1]
        error = attempt([function], values)[0]
        raise Failure(function) from error if isinstance(error, Exception) else None

    while pending:
        outcomes = trials(pending, pending)
        ready = []
        for function, (result, *_) in outcomes.items():
            if not isinstance(result, Exception) and not _varies(outcomes[function]):
                values[spans[function]] = result
                ready.append(function)
        if not ready:
            raise _cycle_from(pending[0], first_read)
        stages.append(ready)
        pending = sorted(set(pending).difference(ready))
    return stages


def by_reads(reads: list[set[int]]) -> tuple[list[list[int]], list[int]]:
    """The stages, given the other functions that each may read; and those that fit in no stage."""
    stages, pending = [], set(range(len(reads)))
    while ready := sorted(function for function in pending if pending.isdisjoint(reads[function])):
        stages.append(ready)
        pending.difference_update(ready)
    return stages, sorted(pending)


def cycle_among(tangled: list[int], reads: list[set[int]]) -> Cycle:
    return _cycle_from(tangled[0], lambda function: min(reads[function].intersection(tangled)))
