"""Numbers and arrays in a file: their types, their exact JSON, and the way back from any source.

A `NumberType` says what a leaf is. `to_json` writes an array so that no digit is lost, and
`to_host` reads whatever a file or a parser gives as an array of the wanted type, or refuses it.
"""

import functools
import math
import re
import warnings
from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from sapwood import _compat, _steps
from sapwood._batching import rows
from sapwood._errors import FormatError, StructureError, brief
from sapwood._files import disk
from sapwood._files.disk import Array
from sapwood._paths import elements
from sapwood._rules import leaves
from sapwood._rules.diagnosis import show

DType = np.dtype[Any]

_LARGEST_EXACT = 2**53  # Many parsers read every JSON number as a double.
_LONGEST_DECIMAL_BITS = 2000  # Python may refuse to convert more than 640 decimal digits.
_INT = re.compile(r"[+-]?([0-9_]+|0x[0-9a-f]+)")
_NAN_WITH_BITS = re.compile(r"nan\((0x[0-9a-f]{1,16})\)")
_SIZED_DTYPE = re.compile(r"[<>|]([SUV][0-9]+|[mM]8(\[([1-9][0-9]*)?[a-zA-Z]+\])?)")
_PYTHON_DTYPES = {"float": "float64", "bool": "bool", "complex": "complex128"}
_PYTHON_DTYPES |= {"int": "object", "real": "object"}

_LONG_BITS = np.finfo(np.longdouble).nmant + 1
_LONG = (np.longdouble, np.clongdouble) if _LONG_BITS > 53 else ()
"""These scalar types have more digits than Python's numbers, on the machines where they do."""


def is_numpys(dtype: DType) -> bool:
    """Whether the dtype is NumPy's own, and not an extension such as bfloat16."""
    return dtype.type.__module__ in ("numpy", "builtins")


@functools.cache
def category(dtype: DType) -> type | None:
    """The Python type that such numbers are, or None for text, dates, records and raw bytes."""
    if dtype.kind in "mMOSUT" or (dtype.kind == "c" and not is_numpys(dtype)):
        return None
    kinds = {bool: np.bool_, int: np.integer, float: np.floating, complex: np.complexfloating}
    return next((cls for cls, kind in kinds.items() if jnp.issubdtype(dtype.type, kind)), None)


@functools.cache
def _dtypes_by_name() -> dict[str, DType]:
    """Machines differ in what a long double is, so its name says how many bits of digits it has."""
    named: dict[str, DType] = {}
    for dtype in map(np.dtype, dict.fromkeys(np.sctypeDict.values())):
        name, swapped = dtype.name, dtype.newbyteorder()
        if dtype.type in _LONG:
            name = f"{dtype.type.__name__}{_LONG_BITS}"
        if dtype.itemsize and dtype.kind not in "mMO":
            has_code = is_numpys(dtype) and dtype.type not in _LONG
            named.setdefault(name, dtype)
            if swapped != dtype:
                named.setdefault(swapped.str if has_code else swapped.byteorder + name, swapped)
    return named | ({"T": np.dtype("T")} if hasattr(np.dtypes, "StringDType") else {})


@functools.cache
def _names_by_dtype() -> dict[DType, str]:
    return {dtype: name for name, dtype in reversed(_dtypes_by_name().items())}


def dtype_to_json(dtype: DType) -> Any:
    """What a file calls the dtype, or None if it has no portable form."""
    if dtype.names is None:
        is_sized = dtype.kind in "mMSU" or (dtype.type is np.void and not dtype.shape)
        return dtype.str if is_sized else _names_by_dtype().get(dtype)
    fields = []
    for name in dtype.names:
        field, offset, *title = dtype.fields[name]  # type: ignore[index]
        if not (base := dtype_to_json(field.base)) or not all(type(t) is str for t in title):
            return None
        fields.append([name, base, list(field.shape), offset, *title])
    return {"fields": fields, "size": dtype.itemsize, "aligned": dtype.isalignedstruct}


def dtype_from_json(stored: Any) -> DType:
    match stored:
        case str() if stored in _dtypes_by_name():
            return _dtypes_by_name()[stored]
        case str() if _SIZED_DTYPE.fullmatch(stored):
            return np.dtype(stored)
        case {"fields": list(fields), "size": int(size), "aligned": bool(is_aligned)}:
            bases = [(dtype_from_json(field[1]), tuple(field[2])) for field in fields]
            columns: Any = {
                "names": [field[0] for field in fields],
                "formats": [(base, shape) if shape else base for base, shape in bases],
                "offsets": [field[3] for field in fields],
                "titles": [field[4] if field[4:] else None for field in fields],
            }
            return np.dtype(columns | {"itemsize": size}, align=is_aligned)  # type: ignore[no-any-return]
        case str() if "longdouble" in stored:
            raise FormatError(
                f"It has an array of {stored}, but this machine's long doubles have "
                f"{_LONG_BITS} bits of digits. Load it on the kind of "
                "machine that saved it, and convert it there."
            )
    raise FormatError(
        f"It has an array of {brief(stored)}, which is no dtype of numbers or text here. If JAX "
        "or NumPy has gained that dtype since, upgrade them."
    )


class NumberType(NamedTuple):
    holder: str  # This is "numpy", "numpy scalar", "jax" or the name of a Python number's type.
    dtype: DType
    shape: tuple[int, ...] = ()  # For a random key, this and the dtype are those of its data.
    weak: bool = False
    key: str | None = None  # This is the implementation of a random key.
    placement: Any = None  # This is the sharding of a committed array, or a stored one's device.

    @property
    def form(self) -> Any:
        if self.holder in _PYTHON_DTYPES:
            return self.holder
        form = [self.holder, dtype_to_json(self.dtype)]
        if self.holder == "numpy scalar":
            return form
        devices = list(self.placement.device_set) if self.placement else []
        device = [devices[0].platform, devices[0].id] if len(devices) == 1 else None
        notes = {"weak": self.weak, "key": self.key, "device": device}
        notes = {name: note for name, note in notes.items() if note}
        return [*form, list(self.shape), notes] if notes else [*form, list(self.shape)]

    @property
    def padding(self) -> int:
        """How many values its unused room counts as, since JSON does not spell that out."""
        return 0 if category(self.dtype) else math.prod(self.shape) * self.dtype.itemsize // 256

    def leaf(self, numbers: Any, place: object) -> Any:
        """The leaf for what `to_host` gave."""
        if self.holder in _PYTHON_DTYPES:
            return numbers.item() if type(numbers) is np.ndarray else numbers
        if self.holder != "jax":
            return numbers if self.holder == "numpy" else numbers[()]
        if jax.dtypes.canonicalize_dtype(self.dtype) != self.dtype:
            raise StructureError(
                f"{place} is a JAX array of {self.dtype}, which JAX would now round. Call "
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


def is_literal(value: Any) -> bool:
    """Whether this is a host number or array that JAX has marked with its type and handed back."""
    is_on_host = isinstance(value, np.ndarray | int | float | complex) and hasattr(value, "dtype")
    return is_on_host and type(value).__module__.startswith("jax.")


def type_of(value: Any) -> NumberType | None:
    """The type of a number or an array, or None for any other value."""
    if type(value) in (float, int, bool, complex):
        return _PYTHON_TYPES[type(value).__name__]
    if is_literal(value):  # It is kept as the plainest value to which JAX gives the same type.
        typed = jax.typeof(value)
        for cls in leaves.WEAK_TYPES:
            if isinstance(value, cls) and jax.typeof(cls()).dtype == typed.dtype:
                return _PYTHON_TYPES[cls.__name__]
        holder = "jax" if typed.weak_type else "numpy"
        return NumberType(holder, typed.dtype, typed.shape, typed.weak_type)
    is_scalar = leaves.is_numpy_scalar(value) or type(value) in (np.datetime64, np.void, np.record)
    if is_scalar or isinstance(value, np.ndarray):
        number_type = NumberType("numpy scalar" if is_scalar else "numpy", value.dtype, value.shape)
        return number_type if dtype_to_json(value.dtype) else None
    if not isinstance(value, jax.Array | jax.ShapeDtypeStruct) or isinstance(value, _compat.Tracer):
        return None
    placement = value.sharding if getattr(value, "committed", False) else None
    if isinstance(value.dtype, np.dtype):
        is_weak = getattr(value, "weak_type", False)
        return NumberType("jax", value.dtype, value.shape, is_weak, None, placement)
    if not isinstance(value, jax.Array) or not jnp.issubdtype(value.dtype, jax.dtypes.prng_key):
        return None
    data, key = jax.random.key_data(value), str(jax.random.key_impl(value))
    return NumberType("jax", data.dtype, data.shape, False, key, placement)


def type_in(form: Any) -> NumberType | None:
    """The type that a stored form describes, or None if it is the form of something else."""
    match form:
        case str():
            return _PYTHON_TYPES.get(form)
        case ["numpy scalar" as holder, name]:
            return NumberType(holder, dtype_from_json(name))
        case ["numpy" | "jax" as holder, name, list(shape), *rest]:
            dtype, notes = dtype_from_json(name), dict(*rest)
            if not all(type(n) is int and n >= 0 for n in shape) or len(shape) > disk.MOST_AXES:
                raise ValueError(f"{brief(shape)} is no shape of up to {disk.MOST_AXES} axes")
            if disk.is_too_large(shape, dtype.itemsize):
                raise ValueError(f"an array of the shape {brief(shape)} is past the limit of 1 TiB")
            # An array goes back to the device that it was committed to, if this process has it.
            devices = jax.local_devices() if "device" in notes else []
            device = next((d for d in devices if [d.platform, d.id] == notes["device"]), None)
            key = str(notes["key"]) if "key" in notes else None
            return NumberType(holder, dtype, tuple(shape), "weak" in notes, key, device)
    return None


def on_host(leaf: Any) -> Array:
    """Unlike `leaves.host_array`, this asks for the transfer, so JAX's transfer guard allows it."""
    if isinstance(leaf, jax.Array):
        is_key = jnp.issubdtype(leaf.dtype, jax.dtypes.prng_key)
        leaf = jax.device_get(jax.random.key_data(leaf) if is_key else leaf)
    return np.asarray(leaf)


def has_rows(given: Any) -> bool:
    """Whether this is an array that may stand for a list."""
    return leaves.is_array(given) and given.ndim > 0 and not leaves.would_lose_meaning(given)


def bits_dtype(dtype: DType) -> DType:
    """A dtype of the same size that means nothing but its bits."""
    return np.dtype(
        f"{'u' if dtype.names is None and dtype.itemsize <= 8 else 'V'}{dtype.itemsize}"
    )


def _bits(array: Array) -> Array:
    return array.view(bits_dtype(array.dtype))


def _native(dtype: DType) -> DType:
    return dtype if dtype.isnative else dtype.newbyteorder("=")


def _in_byte_order(array: Array, dtype: DType) -> Array:
    """`astype` does not keep every bit of a NaN, and extensions may ignore the order."""
    return array if array.dtype == dtype else array.byteswap().view(dtype)


def _columns(array: Array) -> dict[str, Array] | None:
    """Views of the halves of complex numbers or of the fields of records, by their keys in JSON."""
    if array.dtype.names is not None:
        return {disk.key_for(_steps.step(name)): array[name] for name in array.dtype.names}
    if category(array.dtype) is complex:
        return {half: getattr(array, half) for half in elements.HALVES}
    return None


def int_to_json(number: int) -> int | str:
    if abs(number) <= _LARGEST_EXACT:
        return number
    return str(number) if number.bit_length() <= _LONGEST_DECIMAL_BITS else hex(number)


def to_json(array: Array) -> Any:
    """Nested lists that any parser reads, with strings for what JSON's numbers cannot hold."""
    if not array.size:
        return []
    if (columns := _columns(array)) is not None:
        return {key: to_json(column) for key, column in columns.items()}
    items = _items_to_json(_in_byte_order(array, _native(array.dtype)).ravel())
    for length in reversed(array.shape):
        items = [items[start : start + length] for start in range(0, len(items), length)]
    return items[0]


def _items_to_json(flat: Array) -> list[Any]:
    kind = flat.dtype.kind
    if flat.dtype.type in _LONG:
        digits = (np.format_float_scientific(each, trim="-") for each in np.abs(flat))
        return [f"-{d}" if sign else d for d, sign in zip(digits, np.signbit(flat), strict=True)]
    if category(flat.dtype) is float:
        return _floats_to_json(flat)
    if category(flat.dtype) is int:
        return list(map(int_to_json, flat.tolist()))
    if kind in "bUT":
        return list(flat.tolist())
    if kind == "S":
        return [each.decode("latin-1") for each in flat.tolist()]
    if kind not in "mM":
        return [each.tobytes().hex() for each in flat]
    counts = list(map(int_to_json, flat.view(np.int64).tolist()))
    if kind == "m":
        return ["NaT" if is_nat else n for n, is_nat in zip(counts, np.isnat(flat), strict=True)]
    dates = np.datetime_as_string(flat)
    if dates.astype(flat.dtype).tobytes() != flat.tobytes():
        raise OverflowError("NumPy cannot write one of its dates as text")
    return list(dates.tolist())


def _floats_to_json(flat: Array) -> list[Any]:
    with np.errstate(all="ignore"):
        doubles = flat.astype(np.float64)
        if flat.dtype in (np.float16, np.float32):
            # A float32's own digits, such as 0.1, are easier to read than its double's.
            short = flat.astype(str).astype(np.float64)
            doubles = np.where(_bits(short.astype(flat.dtype)) == _bits(flat), short, doubles)
        items: list[Any] = doubles.tolist()
        for index in np.flatnonzero(~np.isfinite(doubles)):
            bits = _bits(flat)[index]
            words = ("inf", "-inf") if np.isinf(doubles[index]) else ("nan", "-nan")
            usual = (w for w in words if _bits(np.array(float(w)).astype(flat.dtype)) == bits)
            items[index] = next(usual, f"nan({int(bits):#x})")
    return items


class _Item(NamedTuple):
    """One item of an array. Its name is only worked out if a message needs it."""

    place: object
    shape: tuple[int, ...]
    at: int

    def __str__(self) -> str:
        return elements.name_of(str(self.place), np.unravel_index(self.at, self.shape))


def to_host(given: Any, wanted: NumberType, place: object) -> Any:
    """An array of the wanted shape and dtype, which may be `given` itself; or a Python int.

    `place` prints as the path, for a message.
    """
    if wanted.holder == "real":
        is_int = isinstance(given, int) or (isinstance(given, str) and _INT.fullmatch(given))
        return _number(given, int if is_int else float, place)
    if wanted.holder == "int":
        return _number(given, int, place)
    if not leaves.is_array(given) and not (isinstance(given, np.generic) and type_of(given)):
        return _from_json(given, wanted.dtype, wanted.shape, place)
    if leaves.would_lose_meaning(given) or not type_of(given):
        problem = leaves.lost_meaning(given, str(place), "the leaf") or f"{place} is {show(given)}."
        raise StructureError(f"{problem} Give it bare, concrete numbers.")
    array = on_host(given)
    if array.shape != wanted.shape:
        raise _wrong_shape(place, f"has the shape {array.shape}", wanted.shape)
    return _cast(array, wanted.dtype, place)


def _from_json(given: Any, dtype: DType, shape: tuple[int, ...], place: object) -> Array:
    if 0 in shape and isinstance(given, list | tuple) and not given:
        return np.zeros(shape, dtype)
    empty = _columns(np.zeros(0, dtype)) if isinstance(given, Mapping) else None
    if empty is not None and given.keys() == empty.keys():
        read = {
            key: _from_json(given[key], each.dtype, shape + each.shape[1:], f"{place}.{key}")
            for key, each in empty.items()
        }
        array = np.zeros(shape, dtype)
        for key, column in (_columns(array) or {}).items():
            column[...] = read[key]
        return array
    # The shape is checked on the way, so a shape that the file only declares takes no memory.
    items = [given]
    for axis, length in enumerate(shape):
        for index, item in enumerate(items):
            is_sequence = isinstance(item, list | tuple) or has_rows(item)
            if not is_sequence or len(item) != length:
                found = f"has {len(item)} items" if is_sequence else f"is {show(item)}"
                raise _wrong_shape(_Item(place, shape[:axis], index), found, shape[axis:])
        items = [each for item in items for each in item]
    if category(dtype):
        return _in_byte_order(_numbers(items, _native(dtype), shape, place), dtype)
    array = np.zeros(len(items), dtype)
    for index, item in enumerate(items):
        array[index : index + 1] = _other_item(item, dtype, _Item(place, shape, index))
    return array.reshape(shape)


def _numbers(items: list[Any], dtype: DType, shape: tuple[int, ...], place: object) -> Array:
    numbers_are: Any = category(dtype)
    wide = dtype.type if dtype.type in _LONG else numbers_are
    odd_nans = {}
    for index, item in enumerate(items):
        if type(item) is wide:
            continue
        if wide is float and type(item) is str and (match := _NAN_WITH_BITS.fullmatch(item)):
            odd_nans[index], item = int(match[1], 16), math.nan
        items[index] = _number(item, wide, _Item(place, shape, index))
    if numbers_are is int:
        span = jnp.iinfo(dtype)  # type: ignore[no-untyped-call]
        for index, item in enumerate(items):
            if not span.min <= item <= span.max:
                raise _does_not_fit(_Item(place, shape, index), item, dtype)
        wide = np.int64 if span.min < 0 else np.uint64
    array = _cast(np.array(items, wide).reshape(shape), dtype, place)
    for index, bits in odd_nans.items():
        fits = not bits >> 8 * dtype.itemsize
        if fits:
            _bits(array).flat[index] = bits
        if not fits or not math.isnan(array.flat[index]):
            raise _does_not_fit(_Item(place, shape, index), f"nan({bits:#x})", dtype)
    return array


def _number(given: Any, wanted: Any, place: object) -> Any:
    """One Python number, or one long double."""
    item, found = given, type_of(given) if getattr(given, "shape", None) == () else None
    if found and category(found.dtype) and not leaves.would_lose_meaning(item):
        item = on_host(item).item()
    try:
        if isinstance(item, str):
            item = _parsed(item.strip().replace("\N{MINUS SIGN}", "-"), wanted)
        is_number = isinstance(item, int | float | complex) or (
            wanted in _LONG and type(item) in _LONG
        )
        is_cut = wanted is np.longdouble and np.iscomplexobj(item)
        if is_number and not is_cut and isinstance(item, bool) == (wanted is bool):
            number = wanted(item)
            # A parser may already have rounded a float that is too large to count in ones.
            is_rounded = isinstance(item, float) and abs(item) >= _LARGEST_EXACT
            if wanted is not int or (number == item and not is_rounded):
                return number
    except (TypeError, ValueError, OverflowError):
        pass
    if isinstance(given, list | tuple) or (leaves.is_array(item) and item.shape):
        raise _wrong_shape(place, f"is {show(given)}", ())
    raise StructureError(f"{place} is {show(given)}, but must be {_advice(given, wanted)}.")


def _parsed(text: str, wanted: type) -> Any:
    if wanted is bool:
        return {"true": True, "false": False}.get(text.lower())
    if wanted is int and _INT.fullmatch(text):
        return int(text, 16 if "x" in text else 10)
    if wanted is complex or "j" in text:
        return complex(text.replace(" ", ""))
    number = float(text)
    if wanted not in _LONG or math.isnan(number):
        return number
    with warnings.catch_warnings(action="ignore"):  # NumPy warns of a subnormal one.
        return np.longdouble(text)


def _advice(given: Any, wanted: type) -> str:
    if wanted is bool:
        return "true or false"
    if wanted is int:
        return "a whole number. To let it take fractions, pass like= a model with a float there"
    words = "a real number" if wanted in (float, np.longdouble) else "a number"
    if isinstance(given, str):
        return f"{words}. Write it as 1234.5 or 1e-3, with no comma, space or unit"
    return f"{words}. Give it one, or leave the name out and pass missing='keep'"


def _other_item(given: Any, dtype: DType, place: object) -> Array:
    """One string, date, duration or run of bytes, as an array without axes."""
    try:
        if isinstance(given, np.generic) and not isinstance(given, str):
            item: Any = given
        elif dtype.kind in "mM" and str(given) == "NaT":
            item = np.array("NaT", dtype)
        elif dtype.kind == "M":
            item = np.datetime64(str(given))
            if str(item)[:4] != str(given)[:4]:  # NumPy wraps a distant year, and reads "now".
                raise OverflowError
        elif dtype.kind == "m":
            count = _number(given, int, place)
            item = np.timedelta64(count, np.datetime_data(dtype))  # type: ignore[arg-type]
        elif dtype.kind == "S":
            item = given if isinstance(given, bytes) else str.encode(given, "latin-1")
        elif dtype.kind in "UT":
            item = np.array(str.__str__(given), dtype.kind)
        elif len(data := bytes.fromhex(given)) == dtype.itemsize and dtype.names is None:
            item = np.ndarray((), _native(dtype), data)
        else:
            raise ValueError
    except (TypeError, ValueError, OverflowError):
        raise _does_not_fit(place, given, dtype) from None
    return _cast(np.asarray(item), dtype, place)


def _cast(array: Array, dtype: DType, place: object) -> Array:
    """Floats are rounded, but nothing is wrapped, cut short or turned into an infinity."""
    if array.dtype == dtype:
        return array
    found, wanted = category(array.dtype), category(dtype)
    if found and wanted:
        can_cast = (found is bool) == (wanted is bool) and (
            wanted is complex or found is not complex
        )
    else:
        is_alike = any(
            {array.dtype.kind, dtype.kind} <= set(each) for each in ("m", "M", "S", "UT")
        )
        can_cast = np.can_cast(array.dtype, dtype, "same_kind" if is_alike else "equiv")
    if not can_cast:
        raise StructureError(
            f"{place} holds {array.dtype}, but must hold {dtype}. Give it bare values of that "
            "type, or pass like= a model with this one."
        )
    if dtype.names is not None:  # Its fields differ only in their byte order.
        return array.astype(dtype)
    array = _in_byte_order(array, _native(array.dtype))
    with np.errstate(all="ignore"):
        try:
            wide = array.astype(np.float64) if found and not is_numpys(array.dtype) else array
            cast = wide.astype(_native(dtype))
            if not wanted:
                is_lost = (cast.astype(wide.dtype) != wide) & (wide == wide)
            elif wanted is int:
                is_lost = cast != wide
            else:
                is_lost = np.isfinite(cast) != np.isfinite(wide)
                if not cast.any():  # The faint wings of an image may underflow, but not all of it.
                    is_lost |= wide != 0
        except (TypeError, OverflowError):
            raise _does_not_fit(place, array, dtype) from None
    if np.any(is_lost):
        index = int(np.argmax(is_lost))
        raise _does_not_fit(_Item(place, array.shape, index), wide.item(index), dtype)
    return _in_byte_order(cast, dtype)


def _wrong_shape(place: object, found: str, shape: tuple[int, ...]) -> StructureError:
    needed = f"have the shape {shape}" if shape else "be one number"
    return StructureError(
        f"{place} {found}, but must {needed}. Correct it, or pass like= a model with this shape."
    )


def _does_not_fit(place: object, value: Any, dtype: DType) -> StructureError:
    return StructureError(
        f"{place} is {brief(value)}, which {dtype} cannot hold. Correct it, or pass like= a model "
        "with a wider type there."
    )
