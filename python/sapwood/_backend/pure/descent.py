"""Says when a flatten should look for a cycle, which JAX's walk would not survive.

The looking is done by `_rules/descent.py`, for both backends. It is slow, and the twin cannot tell
how deep JAX has gone, so it looks on about one call in sixteen.
"""

import itertools

# The pattern is irregular, so that no cycle, whatever its length, can keep step with it.
is_time_to_watch = itertools.cycle([n * n % 251 < 16 for n in range(251)]).__next__
