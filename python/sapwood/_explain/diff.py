"""`diff`."""

from typing import Any

from sapwood._address.compare import Difference, differences


def diff(a: Any, b: Any) -> list[Difference]:
    """Every reason why `jit` would not reuse for `b` the code that it compiled for `a`.

    Each item prints as one line, and has the strings `path`, `kind`, `left` and `right`. The
    values of leaves are not compared, and no array is read.
    """
    return list(differences(a, b, compare_leaves=True))
