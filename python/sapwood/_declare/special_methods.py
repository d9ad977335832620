"""Adds behaviour to a special method of a user's class, without replacing that method.

sapwood wraps `__reduce_ex__`, `__init_subclass__` and the attribute hooks this way. cloudpickle
stores the wrappers with the class, so their attributes `owner` and `own` are a stored format.
"""

import types
from typing import Any


class WrappedMethod:
    """A class attribute that stands in front of the class's own or inherited `name`."""

    name: str

    def __init__(self, owner: type, own: Any) -> None:
        self.owner, self.own = owner, own

    @classmethod
    def install(cls, owner: type) -> None:
        own = vars(owner).get(cls.name)
        if isinstance(own, cls):  # It may also have been copied when a class was remade with slots.
            own = own.own
        type.__setattr__(owner, cls.name, cls(owner, own))

    def following(self, obj: Any, cls: type) -> Any:
        """The method that this one hides, bound to the instance, or None if there is none."""
        if self.own is not None:
            return self.own.__get__(obj, cls)
        # `owner` is missing from the MRO if another decorator has remade the class.
        owner = next(
            (base for base in cls.__mro__ if vars(base).get(self.name) is self), self.owner
        )
        return getattr(super(owner, cls if obj is None else obj), self.name, None)

    def __get__(self, obj: Any, cls: type | None = None) -> Any:
        return self if obj is None else types.MethodType(self, obj)

    def __call__(self, obj: Any, /, *args: Any) -> Any:
        raise NotImplementedError
