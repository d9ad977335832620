"""The bytes of a file: JSON and TOML text, `.npz` archives, and replacing a file in one step.

`write` takes a document and its arrays, and `read` gives them back. `docs/stored-data.md` states
the limits on what a file may ask for. They may rise, but never fall, since files must go on
opening.
"""

import collections
import contextlib
import json
import math
import os
import platform
import shutil
import sys
import threading
import tokenize
import tomllib
import zipfile
import zlib
from collections.abc import Iterable, Iterator, Mapping
from typing import IO, Any, Final

import numpy as np
from numpy.lib import format as npy

from sapwood._declare import codec
from sapwood._errors import FormatError, brief, first_line
from sapwood._rules import contents
from sapwood._steps import Step

if sys.platform != "win32":
    import fcntl

Array = np.ndarray[Any, Any]

VERSION: Final = 1
MOST_AXES: Final = 32
_MOST_ARRAY_BYTES = 2**40
_MOST_EXPANSION = 100
"""A compressed archive may unpack to this many times its size, or to `_ALWAYS_UNPACKED`."""
_ALWAYS_UNPACKED = 2**25

_DOCUMENT = "$sapwood"
"""This member of an archive holds the JSON. No array's name has a dollar sign."""

_ALIGNMENT = 64
"""JAX on a CPU takes over an array that is aligned to this, and would copy any other."""

_CHUNK = 2**18
_SECONDS_BETWEEN_SYNCS = 0.002
_DAMAGE = (zipfile.BadZipFile, zlib.error, tokenize.TokenError, EOFError, OSError, RuntimeError)
_HEADER_READERS = {(1, 0): npy.read_array_header_1_0, (2, 0): npy.read_array_header_2_0}

_encode = json.JSONEncoder(ensure_ascii=False, allow_nan=False).encode
_NESTED = {dict, list}
_LEVELS = {"model": 2 * contents.MAX_DEPTH, "types": 3}
"""This many levels of each half are opened onto lines of their own."""


def is_too_large(shape: Iterable[int], itemsize: int) -> bool:
    """An axis of length 0 does not excuse the others, since code may loop over those."""
    return math.prod(filter(None, [*shape, itemsize])) > _MOST_ARRAY_BYTES


def key_for(step: Step) -> str:
    """The key in a JSON object. One that could pass for a word of the format is put in brackets."""
    name = step.name
    return name if isinstance(name, str) and not name.startswith(("$", "[")) else step.text


def write(path: str, document: dict[str, Any], arrays: Mapping[str, Array] | None) -> None:
    """Write the document as text or, if there are `arrays`, as an archive."""
    lines = [
        f'  "{word}": {_laid_out(value, "  ", _LEVELS.get(word, 0))}'
        for word, value in document.items()
    ]
    # A string that came from a file's name may hold lone surrogates, which this leaves as escapes.
    text = ("{\n" + ",\n".join(lines) + "\n}\n").encode(errors="backslashreplace")
    try:
        with _replacing(os.path.realpath(path)) as file:  # A link stays a link.
            if arrays is None:
                file.write(text)
            else:
                with _syncing_meanwhile(file):
                    _write_archive(file, {_DOCUMENT: np.array(text), **arrays})
    except OSError as error:  # The user has never heard of the draft.
        raise OSError(error.errno, error.strerror or str(error), path) from None


def _laid_out(value: Any, indent: str, levels: int) -> str:
    """Each of the model's names gets a line, as does each row of an array and of a type."""
    if type(value) is float:
        return repr(value)
    if type(value) is dict:
        is_one_line = not value or "$same" in value or "$array" in value
    else:
        is_one_line = type(value) is not list or _NESTED.isdisjoint(map(type, value))
    if is_one_line or not levels:
        return _encode(value)
    inner, lines = indent + "  ", []
    for name, item in value.items() if type(value) is dict else enumerate(value):
        label = f"{_encode(name)}: " if type(value) is dict else ""
        lines.append(inner + label + _laid_out(item, inner, levels - 1))
    opening, closing = ("{", "}") if type(value) is dict else ("[", "]")
    return f"{opening}\n" + ",\n".join(lines) + f"\n{indent}{closing}"


def _write_archive(file: IO[bytes], arrays: Mapping[str, Array]) -> None:
    """`np.savez` would copy each chunk on its way into the zip."""
    with zipfile.ZipFile(file, "w") as archive:
        for name, array in arrays.items():
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                if not array.flags.c_contiguous or array.nbytes < _CHUNK:
                    npy.write_array(member, array, allow_pickle=False)
                    continue
                npy.write_array_header_1_0(member, npy.header_data_from_array_1_0(array))
                data = array.reshape(-1).view(np.uint8).data
                for start in range(0, len(data), _CHUNK):
                    member.write(data[start : start + _CHUNK])


@contextlib.contextmanager
def _syncing_meanwhile(file: IO[bytes]) -> Iterator[None]:
    """Keeps the disk busy while checksums are computed, so that the last sync has little to do."""
    is_written = threading.Event()
    errors: list[OSError] = []  # The system reports a failed write to one sync only.

    def sync() -> None:
        try:
            while not is_written.wait(_SECONDS_BETWEEN_SYNCS):
                os.fsync(file.fileno())
        except OSError as error:
            errors.append(error)

    helper = threading.Thread(target=sync, daemon=True)
    try:
        with contextlib.suppress(RuntimeError):  # Python starts no thread in an `atexit` hook.
            helper.start()
        yield
    finally:
        is_written.set()
        if helper.is_alive():
            helper.join()
    if errors:
        raise errors[0]


@contextlib.contextmanager
def _replacing(target: str) -> Iterator[IO[bytes]]:
    """A draft that takes the place of the old file only once all of it is on the disk."""
    with contextlib.suppress(FileNotFoundError):  # `os.replace` would not ask for permission.
        os.close(os.open(target, os.O_RDWR))
    with _new_draft(target) as file:
        try:
            with contextlib.suppress(OSError):  # There may be no old file, or no modes.
                shutil.copymode(target, file.name)
            yield file
            file.flush()
            os.fsync(file.fileno())
            if sys.platform == "win32":  # Elsewhere the draft must stay open, to stay locked.
                file.close()
            os.replace(file.name, target)
        except BaseException:
            with contextlib.suppress(OSError):
                if file.closed or _has_its_name(file):
                    os.remove(file.name)
            raise


def _new_draft(target: str) -> IO[bytes]:
    """A new, locked file under the first of the target's draft names that no living save holds.

    A save that was killed has lost its lock, so its draft is removed. Each host has names of its
    own, since a lock on a network's disk may hold only there.
    """
    folder, name = os.path.split(target)
    stem = f".sapwood-{zlib.crc32(os.fsencode(platform.node() + name)):08x}"
    number = 0
    while True:
        path = os.path.join(folder, f"{stem}-{number}.tmp")
        with contextlib.suppress(OSError), open(path, "r+b") as old:
            if _lock(old, waits=False) and _has_its_name(old):
                os.remove(path)
        with contextlib.suppress(FileExistsError):
            file = open(path, "xb")  # noqa: SIM115 - The caller closes it.
            _lock(file, waits=True)
            if _has_its_name(file):  # Before it was locked, another save may have removed it.
                return file
            file.close()
        number += 1


def _lock(file: IO[bytes], *, waits: bool) -> bool:
    """False if another save has the lock, or if the system has no locks."""
    if sys.platform != "win32":
        with contextlib.suppress(OSError):
            fcntl.flock(file, fcntl.LOCK_EX if waits else fcntl.LOCK_EX | fcntl.LOCK_NB)
            return True
    return False


def _has_its_name(file: IO[bytes]) -> bool:
    with contextlib.suppress(FileNotFoundError):
        return os.path.samestat(os.fstat(file.fileno()), os.stat(file.name))
    return False


def read(path: str) -> tuple[Any, dict[str, Array]]:
    """What the file holds and, if `save` wrote it as an archive, its arrays."""
    suffix = os.path.splitext(path)[1].lower()
    with open(path, "rb") as file:
        if suffix in (".yaml", ".yml"):
            raise FormatError(
                "sapwood has no YAML parser. Pass yaml.safe_load(file) as the source."
            )
        if suffix != ".npz" and not file.peek(2).startswith(b"PK"):
            return _parse(file.read(), "TOML" if suffix == ".toml" else "JSON"), {}
        arrays = _read_archive(file)
    if _DOCUMENT not in arrays:  # NumPy wrote it, and its members' names are paths.
        return arrays, {}
    return _parse(arrays.pop(_DOCUMENT).tobytes(), "JSON"), arrays


def _parse(data: bytes, language: str) -> Any:
    try:
        if language == "TOML":
            return tomllib.loads(data.decode("utf-8-sig"))
        return json.loads(data, object_pairs_hook=_without_repeats)
    except UnicodeDecodeError as error:
        raise FormatError(
            f"It is not UTF-8 text ({error.reason} at byte {error.start}). If it is {language}, "
            "save it as UTF-8. load reads only .json, .toml and .npz files, and never a pickle."
        ) from None
    except RecursionError:
        raise FormatError(
            f"It is nested more than {contents.MAX_DEPTH} levels deep. Restore it from a copy."
        ) from None
    except ValueError as error:
        raise FormatError(
            f"It is not valid {language}: {error}. Correct that, or restore it from a copy."
        ) from None


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    """A parser would keep the last of two values for one name, and say nothing."""
    members = dict(pairs)
    if len(members) < len(pairs):
        [(name, _)] = collections.Counter(name for name, _ in pairs).most_common(1)
        values = " and ".join([brief(value) for each, value in pairs if each == name][:2])
        raise ValueError(f"it gives {name!r} twice in one object, as {values}")
    return members


def _read_archive(file: IO[bytes]) -> dict[str, Array]:
    """`np.load` would allocate whatever size a header declares, so the sizes are checked first."""
    size, where = os.fstat(file.fileno()).st_size, "its list of members"
    try:
        with zipfile.ZipFile(file, metadata_encoding="utf-8") as archive:
            _check_sizes(archive.infolist(), size)
            arrays = {}
            for info in archive.infolist():
                where, name = info.filename, info.filename.removesuffix(".npy")
                if name in arrays:
                    raise ValueError("there are two members of this name")
                with archive.open(info) as member:
                    arrays[name] = _read_member(member, info)
            return arrays
    except FormatError:
        raise
    except (*_DAMAGE, *codec.DAMAGE, SyntaxError) as error:
        raise FormatError(
            f"The archive is damaged or cut short, in {where} ({first_line(error)}). Save it "
            "again, or restore it from a copy."
        ) from None


def _check_sizes(members: list[zipfile.ZipInfo], size: int) -> None:
    methods = {info.compress_type for info in members}
    if not methods <= {zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED}:
        raise ValueError("it is compressed in a way that NumPy never uses")
    total = sum(info.file_size for info in members)
    if total > size and zipfile.ZIP_DEFLATED not in methods:
        raise ValueError(f"it declares {total:,} bytes, but has {size:,}")
    if total > max(size * _MOST_EXPANSION, _ALWAYS_UNPACKED):
        raise FormatError(
            f"Its {size:,} bytes would unpack to {total:,}, which is more than the limit of "
            f"{_MOST_EXPANSION} times. If you trust it, store it again uncompressed: "
            "np.savez(new_path, **np.load(path))."
        )


def _read_member(member: IO[bytes], info: zipfile.ZipInfo) -> Array:
    shape, is_fortran, dtype = _HEADER_READERS[npy.read_magic(member)](member)
    if dtype.hasobject:
        raise FormatError(
            f"Its member {info.filename} is a pickle, and load never opens one. Store it as an "
            "array of numbers."
        )
    declared, held = math.prod(shape) * dtype.itemsize, info.file_size - member.tell()
    if declared != held or is_too_large(shape, dtype.itemsize):
        raise ValueError(f"it declares the shape {shape} of {dtype}, but has {held:,} bytes")
    padded = np.empty(held + _ALIGNMENT, np.uint8)
    data = padded[-padded.ctypes.data % _ALIGNMENT :][:held]
    for start in range(0, held, _CHUNK):
        chunk = data[start : start + _CHUNK]
        chunk.data[:] = member.read(chunk.size)  # A short read is a ValueError.
    return np.ndarray(shape, dtype, data, order="F" if is_fortran else "C")
