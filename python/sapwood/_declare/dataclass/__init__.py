"""`sapwood.dataclass`: the standard decorator, for a class that is also a pytree.

`decorator` checks the declaration and registers the class. The other modules hold the methods that
the class is given. cloudpickle stores those with the class, so each has a stable name.
"""

from sapwood._declare.dataclass.decorator import dataclass, field

__all__ = ["dataclass", "field"]
