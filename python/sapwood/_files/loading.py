"""`load`: reads a file or a mapping, and hands its entries to `building` or to `filling`.

Every error of the modules below is given the file's name here.
"""

import os
from collections.abc import Mapping
from typing import Any, Literal, TypeVar, overload

from sapwood._declare import codec
from sapwood._errors import (
    FormatError,
    OptionError,
    PathError,
    SapwoodError,
    StructureError,
    brief,
    first_line,
    listing,
    type_name,
)
from sapwood._files import archive, names, renaming, settings, text
from sapwood._files.building import Builder
from sapwood._files.entries import Source, is_comment
from sapwood._files.filling import Filler
from sapwood._files.numbers import Array
from sapwood._files.writer import VERSION
from sapwood._paths import sharing
from sapwood._paths.cursor import Cursor
from sapwood._rules import classes
from sapwood._steps import Name

_Tree = TypeVar("_Tree")
_Source = str | os.PathLike[str] | Mapping[Any, Any] | list[Any]
_Missing = Literal["error", "keep"]

_HALVES = ("model", "form", "types")


@overload
def load(
    source: _Source,
    like: None = None,
    *,
    rename: Mapping[str, Any] | None = None,
    missing: _Missing = "error",
) -> Any: ...
@overload
def load(
    source: _Source,
    like: _Tree,
    *,
    rename: Mapping[str, Any] | None = None,
    missing: _Missing = "error",
) -> _Tree: ...
def load(
    source: _Source,
    like: Any = None,
    *,
    rename: Mapping[str, Any] | None = None,
    missing: _Missing = "error",
) -> Any:
    """The model that `save` wrote; or, with `like`, a copy of that model filled in by name.

    Loading imports nothing, unpickles nothing and calls no constructor. Without `like`, the file's
    classes must have been imported and registered.

    Args:
        source: The path of a file that `save` wrote. With `like`, it may also be that of a typed
            `.json` or `.toml` file, or a mapping from any parser. Its names may be nested, dotted,
            or as `Parameters` prints them.
        like: The model to fill. Each number takes its leaf's type, and classes are not compared.
            The source's static values are applied.
        rename: For each path of the source, the model's path, or None to drop the value. Wildcards
            pair up, as in `{"**.sigma": "**.width"}`. `{"module:Old": New}` follows a class.
        missing: With `"keep"`, what the source lacks keeps its value in `like`, or without `like`
            takes the class's default.

    Examples:
        >>> model = {"lens": {"radius": 1.0, "weights": np.zeros(2)}, "sky": 0.1}
        >>> typed = {"lens": {"r": 3, "weights[1]": "1e-3"}}
        >>> start = sw.load(typed, like=model, rename={"lens.r": "lens.radius"}, missing="keep")
        >>> start["lens"]["radius"], start["lens"]["weights"].tolist(), start["sky"]
        (3.0, [0.0, 0.001], 0.1)
    """
    if missing not in ("error", "keep"):
        raise OptionError(f"missing= was given {brief(missing)}. Pass 'error' or 'keep'.")
    renamed = renaming.read({} if rename is None else rename)
    root, keys = _open_like(like)
    if isinstance(source, str | os.PathLike):
        name, parsed = os.fsdecode(source), None
    else:
        name, parsed = f"the {type_name(source)}", _as_parsed(source)
    try:
        given, arrays = _read(name) if parsed is None else (parsed, None)
        return _load(given, arrays, root, keys, renamed, keeps_missing=missing == "keep")
    except (FormatError, PathError, OptionError) as error:
        raise type(error)(f"Cannot load {name}: {error}") from None
    except SapwoodError as error:
        raise StructureError(f"Cannot load {name}: {error}") from error.__cause__


def _open_like(like: Any) -> tuple[Cursor | None, set[Name]]:
    """The model's cursor, and every name in it."""
    if like is None:
        return None, set()
    root = Cursor(like)
    if root.inner is None and classes.can_register(type(like)):
        raise StructureError(
            f"JAX sees the {type_name(like)} given as like= as one leaf. Pass it to register_model."
        )
    keys = set()
    for cursor in root.walk(not_below=sharing.repeats_in(root)):
        keys.add(cursor.step.name)
        if cursor.is_static and isinstance(cursor.value, dict):
            keys.update(cursor.value)
    return root, keys


def _as_parsed(source: Any) -> Any:
    if isinstance(source, Mapping | list | tuple):
        return source
    if hasattr(source, "keys"):  # It is a labelled series, say.
        return {key: source[key] for key in source.keys()}  # noqa: SIM118
    empty = " A parser gives None for an empty file." * (source is None)
    raise OptionError(f"load takes a path or a mapping, but was given {brief(source)}.{empty}")


def _read(path: str) -> tuple[Any, dict[str, Array] | None]:
    """What the file holds and, if it is an archive, its arrays."""
    suffix = os.path.splitext(path)[1].lower()
    with open(path, "rb") as file:
        if suffix in (".yaml", ".yml"):
            raise FormatError(
                "sapwood has no YAML parser. Pass yaml.safe_load(file) as the source."
            )
        if suffix != ".npz" and not file.peek(2).startswith(archive.MAGIC):
            return text.parse(file.read(), is_toml=suffix == ".toml"), None
        arrays = archive.read(file)
    if archive.DOCUMENT not in arrays:  # NumPy wrote it, and its members' names are paths.
        return arrays, {}
    return text.parse(arrays.pop(archive.DOCUMENT).tobytes()), arrays


def _load(
    given: Any,
    arrays: dict[str, Array] | None,
    like: Cursor | None,
    keys: set[Name],
    renamed: renaming.Renaming,
    keeps_missing: bool,
) -> Any:
    is_saved = isinstance(given, Mapping) and "sapwood" in given
    is_saved = is_saved and ("types" in given or "sapwood" not in keys)
    if not is_saved and like is None:
        raise FormatError(
            'It has no "sapwood" version, so it was not written by save, or is damaged. To read '
            "values by name, pass like= a model to put them in."
        )
    builder = Builder(names.Finder(renamed.definitions), keeps_missing)
    try:
        if is_saved:
            _check_document(given, arrays)
            source = Source(given["model"], given["form"], given["types"], arrays, keys)
        else:
            source = Source(given, None, {}, arrays, keys)
        renaming.apply(source.root, renamed.rules, like)
        if like is None:
            model = builder.build(source.root)
        else:
            filler = Filler(like, builder, is_saved)
            filler.take(source.root, keeps_missing)
    except SapwoodError:
        raise
    except codec.DAMAGE as error:
        if not is_saved:
            raise
        raise FormatError(
            f'Its "form" or "types" are damaged ({first_line(error)}). Restore it from a copy, or '
            'load only its values: load(json.load(file)["model"], like=model).'
        ) from error
    if like is not None:  # This runs other people's code, whose errors are no sign of damage.
        model = filler.result()
        like.close()
    source.close()
    settings.teach(builder.learnt)
    return model


def _check_document(document: Mapping[str, Any], arrays: dict[str, Array] | None) -> None:
    version = document["sapwood"]
    if type(version) in (int, float) and version > VERSION:
        raise FormatError(
            f"It is in format {brief(version)}, but this release reads format {VERSION}. Upgrade "
            "sapwood."
        )
    if isinstance(version, bool) or version != VERSION:
        raise FormatError(
            f'Its "sapwood" is {brief(version)}, but must be the number of a format, such as '
            f"{VERSION}. Restore it from a copy."
        )
    if lacking := [f'"{word}"' for word in _HALVES if document.get(word, ...) is ...]:
        raise FormatError(f"It lacks {listing(lacking)}. Restore it from a copy.")
    strays = [key for key in document if key not in ("sapwood", "arrays", *_HALVES)]
    if strays := [brief(key) for key in strays if not is_comment(key)]:
        raise FormatError(
            f'It has {listing(strays)} outside "model", where it would have no effect. Move that, '
            'or call it "$comment".'
        )
    if odd := sorted(set(document.get("arrays", ())) ^ set(arrays or ())):
        raise FormatError(
            f"Its list of arrays and its members differ in {listing(odd)}. Restore it from a copy."
        )
