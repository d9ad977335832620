"""Follows a constructor's float parameters to the attributes that they end up in.

This serves `float_hints`. It reads bytecode, since a class that cloudpickle carried has no source,
and must be split as it was at home. A value counts if a float argument would have made it a float,
or put one in it.
"""

import dis
import types
from collections.abc import Iterable
from typing import Any, NamedTuple

_JUMPS = frozenset(dis.hasjrel)
_ENDS_A_RUN = ("JUMP_FORWARD", "JUMP_BACKWARD", "RETURN_", "RAISE_", "RERAISE")
_LEAVES_THE_REST = ("POP_", "STORE_", "JUMP", "DELETE_", "NOP", "NOT_TAKEN", "EXTENDED_ARG")
_COMBINES = ("BINARY_OP", "BUILD_MAP", "BUILD_CONST_KEY_MAP", "UNARY_NEGATIVE")
_KEEP_FLOATS = frozenset({"abs", "dict", "list", "max", "min", "sorted", "sum", "tuple"})


class _Value(NamedTuple):
    has_float: bool = False
    label: Any = None  # This is a dotted name, or a constant.
    items: "tuple[_Value, ...]" = ()  # A tuple's items are known until it is unpacked.


class Handover(NamedTuple):
    """A call of a base's constructor, and the arguments of it that have floats."""

    base: str | None  # It is None for `super()`.
    positions: frozenset[int]  # These do not count `self`.
    keywords: frozenset[str]


def _either(first: list[_Value], second: list[_Value]) -> list[_Value]:
    """The stack where two branches meet."""
    if len(first) != len(second):
        return first
    return [a if a.has_float else b for a, b in zip(first, second, strict=True)]


class Flow:
    """One pass over a constructor. What it does not understand gives a value without floats."""

    def __init__(self, init: types.FunctionType, floats: set[str], attributes: Iterable[str] = ()):
        self.attributes = set(attributes)
        self.handovers: list[Handover] = []
        self._floats, self._self = set(floats), init.__code__.co_varnames[:1]
        self._stack: list[_Value] = []
        self._constants = init.__code__.co_consts
        self._keywords: tuple[str, ...] = ()
        arriving: dict[int, list[_Value]] = {}
        is_reached = True
        for instruction in dis.get_instructions(init):
            if (other := arriving.pop(instruction.offset, None)) is not None:
                self._stack = _either(self._stack, other) if is_reached else other
            if instruction.opcode in _JUMPS:
                grown = [*self._stack, _Value()]
                effect = dis.stack_effect(instruction.opcode, instruction.arg, jump=True)
                kept = grown[: len(self._stack) + effect]
                arriving[instruction.argval] = _either(kept, arriving.get(instruction.argval, kept))
            self._run(instruction)
            is_reached = not instruction.opname.startswith(_ENDS_A_RUN)

    def _pop(self, count: int) -> list[_Value]:
        """The deepest comes first. An exception handler has values that no instruction pushed."""
        return [self._stack.pop() if self._stack else _Value() for _ in range(count)][::-1]

    def _run(self, instruction: dis.Instruction) -> None:
        name, argument, count = instruction.opname, instruction.argval, instruction.arg or 0
        effect = dis.stack_effect(instruction.opcode, instruction.arg, jump=False)
        if name.startswith(("LOAD_FAST", "LOAD_DEREF", "STORE_FAST", "STORE_DEREF")):
            self._move_variables(name, argument if isinstance(argument, tuple) else (argument,))
        elif name == "STORE_ATTR":
            value, target = self._pop(2)
            if value.has_float and target.label in self._self:
                self.attributes.add(argument)
        elif name in ("LOAD_CONST", "LOAD_GLOBAL"):
            self._stack += [_Value(label=argument)] * effect
        elif name in ("LOAD_ATTR", "LOAD_METHOD", "LOAD_SUPER_ATTR"):
            taken = self._pop(3 if name == "LOAD_SUPER_ATTR" else 1)
            has_float = taken[0].label in self._self and argument in self.attributes
            self._stack += [_Value(has_float, f"{taken[0].label}.{argument}")] * (
                len(taken) + effect
            )
        elif name == "KW_NAMES":
            self._keywords = self._constants[count]
        elif name in ("CALL", "CALL_KW"):
            self._call(self._pop(1)[0].label if name == "CALL_KW" else self._keywords, count)
        elif name != "PRECALL":  # Python 3.11 pops the arguments here, but we do so at the call.
            self._rearrange(instruction, effect)

    def _move_variables(self, name: str, variables: tuple[str, ...]) -> None:
        """One instruction may store and load two."""
        verbs = [word for word in name.split("_") if word in ("LOAD", "STORE")]
        for verb, variable in zip(verbs, variables, strict=False):
            if verb == "LOAD":
                self._stack.append(_Value(variable in self._floats, variable))
            elif self._pop(1)[0].has_float:
                self._floats.add(variable)

    def _rearrange(self, instruction: dis.Instruction, effect: int) -> None:
        name, count = instruction.opname, instruction.arg or 0
        if name in ("SWAP", "COPY"):
            taken = self._pop(count)
            result = [taken[-1], *taken[1:-1], taken[0]] if name == "SWAP" else [*taken, taken[0]]
        elif name == "UNPACK_SEQUENCE":
            (whole,) = self._pop(1)
            is_known = len(whole.items) == count
            result = list(whole.items[::-1]) if is_known else [_Value(whole.has_float)] * count
        elif name == "BINARY_SUBSCR" or (name, instruction.argrepr) == ("BINARY_OP", "[]"):
            result = [_Value(self._pop(2)[0].has_float)]
        elif name in ("BUILD_TUPLE", "BUILD_LIST", *_COMBINES):
            taken = self._pop(1 - effect)
            items = () if name in _COMBINES else tuple(taken)
            result = [_Value(any(each.has_float for each in taken), items=items)]
        else:
            replaces_top = effect <= 0 and not name.startswith(_LEAVES_THE_REST)
            self._pop(max(-effect, 0) + replaces_top)
            result = [_Value()] * (max(effect, 0) + replaces_top)
        self._stack += result

    def _call(self, keywords: Any, count: int) -> None:
        self._keywords = ()
        arguments = self._pop(count)
        # Before Python 3.13, the lower of these two may be left over from an imported name.
        labels = [each.label for each in self._pop(2) if isinstance(each.label, str)]
        callee = labels[-1] if labels else ""
        has_float = [each.has_float for each in arguments]
        self._stack.append(_Value(callee in _KEEP_FLOATS and any(has_float), f"{callee}()"))
        *_, owner, method = ["", *callee.split(".")]
        if method == "__init__":
            is_super = owner in ("super", "super()")
            positional = has_float[not is_super : count - len(keywords)]
            by_keyword = zip(keywords, has_float[count - len(keywords) :], strict=True)
            self.handovers.append(
                Handover(
                    None if is_super else owner,
                    frozenset(index for index, counts in enumerate(positional) if counts),
                    frozenset(keyword for keyword, counts in by_keyword if counts),
                )
            )
