"""Writes and reads `.npz` archives: a zip with one `.npy` member for each array.

NumPy's own `load` allocates whatever size a member's header declares. So the sizes are checked
here first, against the bytes that the file really has.
"""

import math
import os
import tokenize
import zipfile
import zlib
from collections.abc import Mapping
from typing import IO, Final

import numpy as np
from numpy.lib import format as npy

from sapwood._declare import codec
from sapwood._errors import FormatError, first_line
from sapwood._files import limits
from sapwood._files.numbers import Array

DOCUMENT: Final = "$sapwood"
"""This member is a string of bytes: the JSON document. No array's name has a dollar sign."""

MAGIC: Final = b"PK"

_ALIGNMENT = 64
"""JAX on a CPU takes over an array that is aligned to this, and would copy any other."""

_CHUNK = 2**18

_DAMAGE = (zipfile.BadZipFile, zlib.error, tokenize.TokenError, EOFError, OSError, RuntimeError)
_DAMAGE_IN_HEADER = (SyntaxError, *codec.DAMAGE)
_HEADER_READERS = {(1, 0): npy.read_array_header_1_0, (2, 0): npy.read_array_header_2_0}


def write(file: IO[bytes], document: bytes, arrays: Mapping[str, Array]) -> None:
    with zipfile.ZipFile(file, "w") as archive:
        for name, array in {DOCUMENT: np.array(document), **arrays}.items():
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                _write_member(member, array)


def _write_member(member: IO[bytes], array: Array) -> None:
    if not array.flags.c_contiguous or array.nbytes < _CHUNK:
        npy.write_array(member, array, allow_pickle=False)
        return
    # NumPy would copy each chunk on its way into a zip.
    npy.write_array_header_1_0(member, npy.header_data_from_array_1_0(array))
    data = array.reshape(-1).view(np.uint8).data
    for start in range(0, len(data), _CHUNK):
        member.write(data[start : start + _CHUNK])


def read(file: IO[bytes]) -> dict[str, Array]:
    """Every member, by its name."""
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
    except (*_DAMAGE, *_DAMAGE_IN_HEADER) as error:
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
    if total > max(size * limits.MOST_EXPANSION, limits.ALWAYS_UNPACKED):
        raise FormatError(
            f"Its {size:,} bytes would unpack to {total:,}, which is more than the limit of "
            f"{limits.MOST_EXPANSION} times. If you trust it, store it again uncompressed: "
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
    if declared != held or limits.is_too_large(shape, dtype.itemsize or 1):
        raise ValueError(f"it declares the shape {shape} of {dtype}, but has {held:,} bytes")
    padded = np.empty(held + _ALIGNMENT, np.uint8)
    data = padded[-padded.ctypes.data % _ALIGNMENT :][:held]
    for start in range(0, held, _CHUNK):
        chunk = data[start : start + _CHUNK]
        chunk.data[:] = member.read(chunk.size)  # A short read is a ValueError.
    return np.ndarray(shape, dtype, data, order="F" if is_fortran else "C")
