"""Writes the figures of a report with as many digits as their errors justify."""

import decimal
import math
from collections.abc import Sequence

_WITHOUT_ERROR = 7  # A figure with no error gets at most this many significant digits.
_MOST = 15


def _exponent(number: float) -> int:
    """That of the number as it is written with two digits, so 0.0999 counts as 0.10."""
    return int(f"{number:.1e}".partition("e")[2])


def to_the_error(figures: Sequence[float], error: float | None) -> list[str]:
    """A value, and then figures of its kind, all to the place of the error's second digit."""
    if not error or not all(map(math.isfinite, [*figures, error])):
        return [f"{figure:.{_WITHOUT_ERROR}g}" for figure in figures]
    largest = _exponent(max(abs(figures[0]), error))
    last = max(_exponent(error) - 1, largest - _MOST)
    if _exponent(error) < last:  # The error is beyond the value's last digit, but it is not zero.
        return [f"{each:.1e}" if each == error else f"{each:.{_MOST}g}" for each in figures]
    if -5 < largest < 9:
        return [f"{round(figure, -last):z.{max(-last, 0)}f}" for figure in figures]
    # Decimals scale exactly, also at the ends of a float's range.
    scaled = (decimal.Decimal(figure).scaleb(-largest) for figure in figures)
    return [f"{figure:z.{largest - last}f}e{largest:+03d}" for figure in scaled]


def with_points_in_line(cells: Sequence[str]) -> list[str]:
    """The figures of a column, with their decimal points below each other."""
    whole = [len(cell.partition(".")[0].partition("e")[0]) for cell in cells]
    return [" " * (max(whole) - count) + cell for count, cell in zip(whole, cells, strict=True)]
