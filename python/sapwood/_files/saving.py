"""`save`: writes a model's document to a file, in one step as far as any reader can see."""

import contextlib
import os
import secrets
import shutil
import threading
from collections.abc import Iterator
from typing import IO, Any

from sapwood._errors import OptionError, brief
from sapwood._files import archive, text
from sapwood._files.numbers import Array
from sapwood._files.writer import Writer

_SECONDS_BETWEEN_SYNCS = 0.002


def save(path: str | os.PathLike[str], tree: Any) -> None:
    """Write a whole model to a file, static values included, so that `load` gives it back exactly.

    What cannot be saved is refused by its path, before anything is written. If the write fails,
    an earlier file of that name is left whole.

    Args:
        path: It ends in `.json`, for a file that people can read and edit, or in `.npz`, for large
            arrays.
        tree: Any pytree of registered classes, dataclasses, containers, numbers and arrays.

    Examples:
        >>> import json, os, tempfile
        >>> with tempfile.TemporaryDirectory() as folder:
        ...     path = os.path.join(folder, "fit.json")
        ...     sw.save(path, {"lens": {"centre": (0.0, 1.0), "radius": 2.5}})
        ...     with open(path) as file:
        ...         json.load(file)["model"]
        {'lens': {'centre': [0.0, 1.0], 'radius': 2.5}}
    """
    if not isinstance(path, str | os.PathLike):
        raise OptionError(f"save takes the path first, but was given {brief(path)}.")
    suffix = os.path.splitext(os.fsdecode(path))[1].lower()
    if suffix not in (".json", ".npz"):
        raise OptionError(
            f"Cannot tell the format of {os.fsdecode(path)}. End the name in .json, for a file to "
            "read and edit, or in .npz, for large arrays."
        )
    arrays: dict[str, Array] | None = {} if suffix == ".npz" else None
    document = text.to_json(Writer(arrays).document(tree))
    with _replacing(os.fsdecode(path)) as file:
        if arrays is None:
            file.write(document)
        else:
            with _syncing_meanwhile(file):
                archive.write(file, document, arrays)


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
def _replacing(path: str) -> Iterator[IO[bytes]]:
    """A new file that takes the place of the old one only once all of it is on the disk."""
    target = os.path.realpath(path)  # A link stays a link.
    draft = os.path.join(os.path.dirname(target), f".sapwood-{secrets.token_hex(8)}.tmp")
    try:
        with open(draft, "xb") as file:
            with contextlib.suppress(OSError):  # There may be no old file, or no modes.
                shutil.copymode(target, draft)
            yield file
            file.flush()
            os.fsync(file.fileno())
        os.replace(draft, target)
    except BaseException as error:
        with contextlib.suppress(OSError):
            os.remove(draft)
        if isinstance(error, OSError) and error.errno:  # The user has never heard of the draft.
            raise OSError(error.errno, error.strerror, path) from None
        raise
