"""Numbers and arrays in a file: their types, their exact JSON, and the way back from any source.

A `NumberType` says what a leaf is. `to_json` writes its numbers so that no bit is lost, and
`to_host` reads whatever a file or a parser gives as numbers of that type, or refuses it.
"""

import functools
import math
import re
from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from sapwood import _compat
from sapwood._batching import rows
from sapwood._errors import FormatError, StructureError, brief, first_line
from sapwood._files import limits
from sapwood._paths.elements import HALVES
from sapwood._rules import leaves, meanings
from sapwood._rules.wording import show

Array = np.ndarray[Any, Any]

_LARGEST_EXACT = 2**53  # Many parsers read every JSON number as a double.
_LONGEST_DECIMAL_BITS = 2000  # Python may refuse to convert more than 640 decimal digits.
_INT = re.compile(r"[+-]?([0-9_]+|0x[0-9a-f]+)")
_NAN_WITH_BITS = re.compile(r"nan\((0x[0-9a-f]{1,16})\)")
_PYTHON_DTYPES = {"float": "float64", "bool": "bool", "complex": "complex128"}
_PYTHON_DTYPES |= {"int": "object", "real": "object"}


@functools.cache
def category(dtype: np.dtype[Any]) -> type | None:
    """The Python type that such numbers are, or None if they have no portable form."""
    if dtype.kind == "c":
        return complex if dtype.type in (np.complex64, np.complex128) else None
    if dtype.kind == "b":
        return bool
    if dtype.kind in "mMOSUT" or dtype.names or dtype.itemsize > 8:
        return None
    if jnp.issubdtype(dtype, np.integer):
        return int
    return float if jnp.issubdtype(dtype, np.floating) else None


def _dtype_name(dtype: np.dtype[Any]) -> str:
    return dtype.name if dtype.isnative else dtype.str


@functools.cache
def _dtypes_by_name() -> dict[str, np.dtype[Any]]:
    native = [np.dtype(each) for each in dict.fromkeys(np.sctypeDict.values())]
    native = [dtype for dtype in reversed(native) if category(dtype)]
    swapped = [dtype.newbyteorder() for dtype in native if dtype.type.__module__ == "numpy"]
    return {_dtype_name(dtype): np.dtype(_dtype_name(dtype)) for dtype in (*swapped, *native)}


class NumberType(NamedTuple):
    holder: str  # This is "numpy", "numpy scalar", "jax" or the name of a Python number's type.
    dtype: np.dtype[Any]
    shape: tuple[int, ...] = ()  # For a random key, this and the dtype are those of its data.
    weak: bool = False
    key: str | None = None  # This is the implementation of a random key.
    placement: Any = None  # This is the sharding of a committed array, or a stored one's device.

    @property
    def form(self) -> Any:
        if self.holder in _PYTHON_DTYPES:
            return self.holder
        if self.holder == "numpy scalar":
            return [self.holder, _dtype_name(self.dtype)]
        devices = list(self.placement.device_set) if self.placement else []
        device = [devices[0].platform, devices[0].id] if len(devices) == 1 else None
        notes = {"weak": self.weak, "key": self.key, "device": device}
        notes = {name: note for name, note in notes.items() if note}
        return [self.holder, _dtype_name(self.dtype), list(self.shape), *[notes] * bool(notes)]

    def leaf(self, numbers: Any, path: str) -> Any:
        """The leaf for what `to_host` gave."""
        if self.holder in _PYTHON_DTYPES:
            return numbers.item() if type(numbers) is np.ndarray else numbers
        if self.holder != "jax":
            return numbers if self.holder == "numpy" else numbers[()]
        if jax.dtypes.canonicalize_dtype(self.dtype) != self.dtype:
            raise StructureError(
                f"{path} is a JAX array of {self.dtype}, which JAX would now round. Call "
                "jax.config.update('jax_enable_x64', True) first; or, to have it rounded, pass "
                "like= a model of 32-bit arrays."
            )
        array = jax.device_put(numbers, self.placement)
        if self.key:
            return jax.random.wrap_key_data(array, impl=self.key)
        return rows.compiled_weaken(array) if self.weak else array


_PYTHON_TYPES = {name: NumberType(name, np.dtype(dtype)) for name, dtype in _PYTHON_DTYPES.items()}

REAL = _PYTHON_TYPES["real"]
"""The type of an int that was given for a float parameter, so that a float may take its place."""


def type_of(value: Any) -> NumberType | None:
    """The type of a number or an array, or None for any other value."""
    if type(value) in (float, int, bool, complex):
        return _PYTHON_TYPES[type(value).__name__]
    if isinstance(value, np.ndarray) or leaves.is_numpy_scalar(value):
        holder = "numpy" if isinstance(value, np.ndarray) else "numpy scalar"
        return NumberType(holder, value.dtype, value.shape) if category(value.dtype) else None
    if not isinstance(value, jax.Array | jax.ShapeDtypeStruct) or isinstance(value, _compat.Tracer):
        return None
    placement = value.sharding if getattr(value, "committed", False) else None
    if jnp.issubdtype(value.dtype, jax.dtypes.prng_key):
        if not isinstance(value, jax.Array):
            return None
        data, key = jax.random.key_data(value), str(jax.random.key_impl(value))
        return NumberType("jax", data.dtype, data.shape, False, key, placement)
    is_weak = getattr(value, "weak_type", False)
    number_type = NumberType("jax", value.dtype, value.shape, is_weak, None, placement)
    return number_type if category(value.dtype) else None


def type_in(form: Any) -> NumberType | None:
    """The type that a stored form describes, or None if it is the form of something else."""
    match form:
        case str():
            return _PYTHON_TYPES.get(form)
        case ["numpy scalar" as holder, name]:
            return NumberType(holder, _dtype_named(name))
        case ["numpy" | "jax" as holder, name, list(shape), *rest]:
            dtype, notes = _dtype_named(name), dict(*rest)
            if not all(type(n) is int and n >= 0 for n in shape) or len(shape) > limits.MOST_AXES:
                raise ValueError(f"{brief(shape)} is no shape of up to {limits.MOST_AXES} axes")
            if limits.is_too_large(shape, dtype.itemsize):
                raise ValueError(f"an array of the shape {brief(shape)} is past the limit of 1 TiB")
            placement = _placement(notes["device"]) if "device" in notes else None
            key = str(notes["key"]) if "key" in notes else None
            return NumberType(holder, dtype, tuple(shape), "weak" in notes, key, placement)
    return None


def _dtype_named(name: str) -> np.dtype[Any]:
    if name not in _dtypes_by_name():
        raise FormatError(
            f"It has an array of {brief(name)}, which is no dtype of numbers here. If JAX has "
            "gained that dtype since, upgrade JAX."
        )
    return _dtypes_by_name()[name]


def _placement(stored: Any) -> Any:
    """An array goes back to the device that it was committed to, if this process has it."""
    devices = (each for each in jax.local_devices() if [each.platform, each.id] == stored)
    return next(devices, None)


def on_host(leaf: Any) -> Array:
    """Unlike `leaves.host_array`, this asks for the transfer, so JAX's transfer guard allows it."""
    if isinstance(leaf, jax.Array):
        is_key = jnp.issubdtype(leaf.dtype, jax.dtypes.prng_key)
        leaf = jax.device_get(jax.random.key_data(leaf) if is_key else leaf)
    return np.asarray(leaf)


def has_rows(given: Any) -> bool:
    """Whether this is an array that may stand for a list."""
    return leaves.is_array(given) and given.ndim > 0 and not meanings.would_lose(given)


def bits_of(array: Array) -> Array:
    return array.view(f"u{array.itemsize}")


def int_to_json(number: int) -> int | str:
    if abs(number) <= _LARGEST_EXACT:
        return number
    return str(number) if number.bit_length() <= _LONGEST_DECIMAL_BITS else hex(number)


def to_json(array: Array) -> Any:
    """Nested lists that any parser reads, with strings for what JSON's numbers cannot hold."""
    array = array.astype(array.dtype.newbyteorder("="), copy=False)
    numbers_are = category(array.dtype)
    if not array.size:
        return []
    if numbers_are is complex:
        return {half: to_json(getattr(array, half)) for half in HALVES}
    flat = array.ravel()
    if numbers_are is float:
        items = _floats_to_json(flat)
    else:
        items = flat.tolist() if numbers_are is bool else list(map(int_to_json, flat.tolist()))
    for length in reversed(array.shape):
        items = [items[start : start + length] for start in range(0, len(items), length)]
    return items[0]


def _floats_to_json(flat: Array) -> list[Any]:
    with np.errstate(all="ignore"):
        doubles = flat.astype(np.float64)
        if flat.dtype in (np.float16, np.float32):
            # A float32's own digits, such as 0.1, are easier to read than its double's.
            short = flat.astype(str).astype(np.float64)
            doubles = np.where(bits_of(short.astype(flat.dtype)) == bits_of(flat), short, doubles)
        items: list[Any] = doubles.tolist()
        for index in np.flatnonzero(~np.isfinite(doubles)):
            bits = bits_of(flat)[index]
            words = ("inf", "-inf") if np.isinf(doubles[index]) else ("nan", "-nan")
            usual = (w for w in words if bits_of(np.array(float(w)).astype(flat.dtype)) == bits)
            items[index] = next(usual, f"nan({int(bits):#x})")
    return items


def to_host(given: Any, wanted: NumberType, path: str) -> Any:
    """The numbers as an array of the wanted shape and dtype, which may be `given` itself.

    A Python int or float comes back as it is, since a model may have very many.
    """
    if wanted.holder == "float" and type(given) is float:
        return given
    if wanted.holder == "real":
        is_int = isinstance(given, int) or (isinstance(given, str) and _INT.fullmatch(given))
        return _number(given, int if is_int else float, path)
    if wanted.holder == "int":
        return _number(given, int, path)
    if not leaves.is_array(given):
        return _from_json(given, wanted.dtype, wanted.shape, path)
    if meanings.would_lose(given) or not type_of(given):
        problem = meanings.loss(given, path, "the leaf") or f"{path} is {show(given)}."
        raise StructureError(f"{problem} Give it bare, concrete numbers.")
    array = on_host(given)
    if array.shape != wanted.shape:
        raise _wrong_shape(path, f"has the shape {array.shape}", wanted.shape)
    return _cast(array, wanted.dtype, path)


def _wrong_shape(path: str, found: str, shape: tuple[int, ...]) -> StructureError:
    needed = f"have the shape {shape}" if shape else "be one number"
    return StructureError(
        f"{path} {found}, but must {needed}. Correct it, or pass like= a model with this shape."
    )


def _from_json(given: Any, dtype: np.dtype[Any], shape: tuple[int, ...], path: str) -> Array:
    numbers_are, native = category(dtype), dtype.newbyteorder("=")
    if numbers_are is complex and isinstance(given, Mapping) and given.keys() == set(HALVES):
        half_dtype = np.empty(0, native).real.dtype
        real, imag = (_from_json(given[h], half_dtype, shape, f"{path}.{h}") for h in HALVES)
        array = np.empty(shape, native)
        array.real, array.imag = real, imag
        return array.astype(dtype, copy=False)
    items = _flat_items(given, shape, path)
    odd_nans = {}
    for index, item in enumerate(items):
        if type(item) is not numbers_are:
            if (
                numbers_are is float
                and type(item) is str
                and (match := _NAN_WITH_BITS.fullmatch(item))
            ):
                odd_nans[index] = int(match[1], 16)
            place = functools.partial(element_path, path, shape, index)
            items[index] = math.nan if index in odd_nans else _number(item, numbers_are, place)
    if numbers_are is int:
        span = jnp.iinfo(native)  # type: ignore[no-untyped-call]
        for index, item in enumerate(items):
            if not span.min <= item <= span.max:
                raise _does_not_fit(element_path(path, shape, index), item, dtype)
        wide = np.array(items, np.int64 if span.min < 0 else np.uint64)
    else:
        wide = np.array(items, numbers_are)
    array = _cast(wide.reshape(shape), native, path)
    for index, bits in odd_nans.items():
        is_nan = not bits >> 8 * native.itemsize
        if is_nan:
            bits_of(array).flat[index] = bits
        if not is_nan or not math.isnan(array.flat[index]):
            raise _does_not_fit(element_path(path, shape, index), f"nan({bits:#x})", dtype)
    return array.astype(dtype, copy=False)


def _flat_items(given: Any, shape: tuple[int, ...], path: str) -> list[Any]:
    """The shape is checked on the way, so a shape that the file only declares takes no memory."""
    items = [given]
    if 0 in shape and isinstance(given, list | tuple) and not given:
        return []
    for axis, length in enumerate(shape):
        for index, item in enumerate(items):
            is_sequence = isinstance(item, list | tuple) or has_rows(item)
            if not is_sequence or len(item) != length:
                found = f"has {len(item)} items" if is_sequence else f"is {show(item)}"
                raise _wrong_shape(element_path(path, shape[:axis], index), found, shape[axis:])
        items = [each for item in items for each in item]
    return items


def element_path(path: str, shape: tuple[int, ...], index: int) -> str:
    """The name that `Parameters` gives to one number of an array."""
    return f"{path}[{', '.join(map(str, np.unravel_index(index, shape)))}]" if shape else path


def _number(given: Any, wanted: Any, place: Any) -> Any:
    """One Python number. `place` is its path, or makes that."""
    item = given
    if getattr(item, "shape", None) == () and type_of(item) and not meanings.would_lose(item):
        item = on_host(item).item()
    try:
        if isinstance(item, str):
            item = _parsed(item, wanted)
        if isinstance(item, bool) == (wanted is bool) and isinstance(item, int | float | complex):
            number = wanted(item)
            # A parser may already have rounded a float that is too large to count in ones.
            is_rounded = isinstance(item, float) and abs(item) >= _LARGEST_EXACT
            if wanted is not int or (number == item and not is_rounded):
                return number
    except (TypeError, ValueError, OverflowError):
        pass
    path = place() if callable(place) else place
    if isinstance(given, list | tuple) or (leaves.is_array(item) and item.shape):
        raise _wrong_shape(path, f"is {show(given)}", ())
    raise StructureError(f"{path} is {show(given)}, but must be {_advice(given, wanted)}.")


def _parsed(text: str, wanted: type) -> Any:
    text = text.strip().replace("\N{MINUS SIGN}", "-")
    if wanted is bool:
        return {"true": True, "false": False}.get(text.lower())
    if wanted is int and _INT.fullmatch(text):
        return int(text, 16 if "x" in text else 10)
    return complex(text.replace(" ", "")) if wanted is complex else float(text)


def _advice(given: Any, wanted: type) -> str:
    if wanted is bool:
        return "true or false"
    if wanted is int:
        return "a whole number. To let it take fractions, pass like= a model with a float there"
    words = "a real number" if wanted is float else "a number"
    if isinstance(given, str):
        return f"{words}. Write it as 1234.5 or 1e-3, with no comma, space or unit"
    return f"{words}. Give it one, or leave the name out and pass missing='keep'"


def _does_not_fit(path: str, number: Any, dtype: np.dtype[Any]) -> StructureError:
    return StructureError(
        f"{path} is {brief(number)}, which {dtype} cannot hold. Correct it, or pass like= a model "
        "with a wider type there."
    )


def _cast(array: Array, dtype: np.dtype[Any], path: str) -> Array:
    """Floats are rounded, but nothing is wrapped, truncated or turned into an infinity."""
    if array.dtype == dtype:
        return array
    found, wanted = category(array.dtype), category(dtype)
    if (found is bool) != (wanted is bool) or (found is complex and wanted is not complex):
        raise StructureError(
            f"{path} holds {array.dtype}, but must hold {dtype}. Convert it, or pass like= a model "
            "with this type."
        )
    with np.errstate(all="ignore"):
        try:
            wide = array if array.dtype.kind in "biufc" else array.astype(np.float64)
            cast = wide.astype(dtype)
        except TypeError as error:
            raise StructureError(f"{path} cannot be {dtype} ({first_line(error)}).") from None
        if wanted is int:
            is_lost = cast != wide
        else:
            is_lost = np.isfinite(cast) != np.isfinite(wide)
            if not cast.any():  # The faint wings of an image may underflow, but not all of it.
                is_lost |= wide != 0
    if is_lost.any():
        index = int(np.argmax(is_lost))
        raise _does_not_fit(element_path(path, array.shape, index), wide.flat[index].item(), dtype)
    return cast
