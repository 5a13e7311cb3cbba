"""Flags that several commands share, and how flags become settings."""

import os
from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from capflow.cli.terminal import progress_line
from capflow.config.addresses import require_local
from capflow.config.settings import Settings, model_folder, sources
from capflow.config.values import WORK_FOLDER, Source, pretrained_source, rule_parts
from capflow.errors import UsageError
from capflow.sources.shard_files import files_of, is_glob

Folder = Annotated[Path, Argument(metavar="DIR", help="The dataset's folder.")]
Json = Annotated[bool, Option("--json", help="Print JSON.")]
Workers = Annotated[int | None, Option(min=1, max=1024, metavar="N", help="Cores for this run. [default: all cores]")]
Memory = Annotated[str | None, Option(metavar="SIZE", help="For this run, all local workers together. [default: 4GB]")]
Encoding = Annotated[str | None, Option(metavar="NAME", help="Of text files with no byte-order mark. [default: utf-8]")]
Images = Annotated[
    list[str] | None, Option(metavar="[SPLIT=]FOLDER", help="A folder, zip or tar of pictures. Repeatable.")
]
ImageColumn = Annotated[str | None, Option(metavar="NAME", help="The column or JMESPath that names the image.")]
CaptionColumns = Annotated[
    list[str] | None, Option("--caption-column", metavar="NAME", help="A column or JMESPath with captions. Repeatable.")
]
IdColumn = Annotated[
    str | None, Option(metavar="NAME|none|auto", help="The column that is the image's id, if any. [default: auto]")
]
Sidecar = Annotated[
    str | None,
    Option(metavar="lines|whole", help="A caption on each line of a picture's .txt, or one in all. [default: lines]"),
]
Tokenizer = Annotated[
    str | None, Option(metavar="NAME", help="words, neuraltalk2, whitespace or chars. [default: words]")
]
Split = Annotated[
    str | None,
    Option(
        metavar="SIZES",
        help="Fractions or counts; one may be `rest`. [default: supplied, else train=0.9,val=0.05,test=0.05]",
    ),
]
SplitLists = Annotated[
    list[str] | None, Option("--split-list", metavar="SPLIT=FILE", help="A file that lists a split. Repeatable.")
]
GroupBy = Annotated[str | None, Option(metavar="FIELD", help="Keep images with one value of this field in one split.")]
StratifyBy = Annotated[str | None, Option(metavar="FIELD", help="Give each split the same mix of this field.")]

Embed = Annotated[
    str | None,
    Option(metavar="MODEL", help="Find disguised copies and wrong captions with this Hugging Face model or folder."),
]

Download = Annotated[bool | None, Option(help="Fetch the pictures from the web addresses in the captions' table.")]
AllowHosts = Annotated[
    list[str] | None, Option("--allow-host", metavar="HOST", help="Download from this private host too. Repeatable.")
]

Where = Annotated[
    list[str] | None, Option(metavar="EXPRESSION", help="Keep the captions for which this SQL is true. Repeatable.")
]
Exclude = Annotated[
    list[str] | None, Option(metavar="FILE", help="Images to take down: a path, id, address or SHA-256 on each line.")
]
Corrections = Annotated[list[str] | None, Option(metavar="FILE", help="A table of image, caption and new_caption.")]
Duplicates = Annotated[
    str | None, Option(metavar="keep|merge", help="merge leaves the largest copy, with all captions. [default: keep]")
]
Decontaminate = Annotated[
    list[str] | None, Option(metavar="PATH", help="Pictures of which no copy may be in training. Repeatable.")
]

_SOURCES = ("captions", "images", "annotations", "split_lists")
_GLOBS = ("captions", "images")


def changed_settings(flags: Mapping[str, Any], folder: Path) -> dict[str, Any]:
    """The flags that were given, as `capflow.toml` in `folder` would have them. `none` restores a default."""
    changes = {
        key: value for key, value in flags.items() if key in Settings.__struct_fields__ and value not in (None, [])
    }
    for key, value in changes.items():
        if key == "id_column":
            # Here `none` is a choice of its own.
            changes[key] = None if value in ("auto", "") else value
        elif value in ("none", ["none"], "", [""]) or (key, value) == ("split", "supplied"):
            changes[key] = None
        elif key in _SOURCES:
            changes[key] = [_seen_from(folder, Source.parse(text), may_be_glob=key in _GLOBS) for text in value]
        elif key == "vocab_from":
            changes[key] = _local_path(folder, value)
        elif key in ("exclude", "corrections", "decontaminate"):
            changes[key] = [_local_path(folder, text) for text in value]
        elif key == "rule":
            changes[key] = [f"{_local_path(folder, file)}:{function}" for file, function in map(rule_parts, value)]
        elif key == "vocab" and isinstance(tokenizer := pretrained_source(value), Path):
            path = _seen_from(folder, Source(tokenizer))
            changes[key] = f"hf:{path}" if path.startswith((".", "/")) else f"hf:./{path}"
        elif key in ("embed", "features") and (model := model_folder(value, Path())):
            path = _seen_from(folder, Source(model))
            changes[key] = path if path.startswith(".") or Path(path).is_absolute() else f"./{path}"
    return changes


def with_own_pictures(
    changes: dict[str, Any], folder: Path, saved: Settings | None = None, work: Path | None = None
) -> dict[str, Any]:
    """Sources that hold their pictures need no `--images`, nor do those that take their place."""
    from capflow.sources.forms.containers import holds_pictures

    if saved and (saved.images not in ([], saved.captions) or changes.get("captions") == saved.captions):
        return changes
    if "images" in changes or changes.get("download", saved and saved.download):
        return changes
    work = work or folder.resolve() / WORK_FOLDER
    given = sources(changes.get("captions") or [], folder.resolve(), work)
    _copy_addressed(given, work)
    found = list(map(files_of, given))
    plain = [source for source, files in zip(given, found, strict=True) if files.is_plain_folder(source.path)]
    if plain and (len(plain) < len(given) or len({source.split for source in plain}) < len(plain)):
        return changes
    if plain or (given and all(map(holds_pictures, found))):
        return {"images": changes["captions"]} | changes
    return changes


def _copy_addressed(given: list[Source], work: Path) -> None:
    """Only its files tell what a source holds. The build would copy them anyway, and does not do so again."""
    from capflow.sources.mirror import list_source, update_mirror

    for address in filter(None, (source.address for source in given)):
        if not (listing := list_source(address)).wanted:
            raise UsageError(f"{address}: there is no such object or folder")
        with progress_line() as show:
            update_mirror(listing, work, partial(show, f"fetching {address}"))


def _local_path(folder: Path, text: str) -> str:
    require_local(text, "download it first")
    return _seen_from(folder, Source(Path(text)))


def _seen_from(folder: Path, source: Source, *, may_be_glob: bool = False) -> str:
    if source.address:
        return f"{source.split}={source.address}" if source.split else source.address
    if may_be_glob and is_glob(source.path):
        if not files_of(source).files:
            raise UsageError(f"{source.path}: no file matches this pattern")
    elif not source.path.exists():
        raise UsageError(f"{source.path}: there is no such file or folder")
    path = source.path.as_posix()
    if not source.path.is_absolute() or ".." in source.path.parts:
        path = _without_detours(source.path.absolute(), folder.absolute())
    if not source.path.is_absolute():
        path = os.path.relpath(path, folder.resolve())
        path = f"./{path}" if ("=" in path or path.startswith("~")) and not path.startswith("../") else path
    return f"{source.split}={path}" if source.split else path


def _without_detours(path: Path, folder: Path) -> str:
    """Follow links up to the last `..`, or the last folder shared with the dataset. People repoint the later ones."""
    start = next(part for part in (path, *path.parents) if part.name == ".." or folder.is_relative_to(part))
    return (start.resolve() / path.relative_to(start)).as_posix()
