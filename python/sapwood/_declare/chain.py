"""Adds behaviour to a user's special method without replacing it."""

import types
from typing import Any


class Chained:
    """A class attribute that stands in front of the class's own or inherited `name`."""

    name: str

    def __init__(self, owner: type, own: Any) -> None:
        self.owner, self.own = owner, own

    @classmethod
    def install(cls, owner: type) -> None:
        own = vars(owner).get(cls.name)
        if isinstance(own, cls):  # also one copied over when a class is remade with slots
            own = own.own
        type.__setattr__(owner, cls.name, cls(owner, own))

    def following(self, obj: Any, cls: type) -> Any:
        """The method that this one hides, bound; None if there is none."""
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
