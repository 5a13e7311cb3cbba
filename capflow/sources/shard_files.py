"""The files that a caption source stands for: itself, or the shards that a folder or a glob holds now."""

import os
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from capflow.config.file import CONFIG_NAME
from capflow.config.values import SPLIT_NAME, Source, canonical_split
from capflow.files import walk_once
from capflow.sources.picture_names import PICTURE_NAME

TAR_NAME = re.compile(r"\.(?:tar|tar\.gz|tgz)$", re.IGNORECASE)
SHARD_NAME = re.compile(r"\.(?:tar|tar\.gz|tgz|parquet|arrow)$", re.IGNORECASE)
_TABLE_NAME = re.compile(r"\.(?:jsonl|[ct]sv)(?:\.gz)?$", re.IGNORECASE)
# The table of a Hugging Face image folder. Its file names start at the folder that it lies in.
_METADATA_NAME = re.compile(r"metadata\.(?:jsonl|csv|parquet)")
_LOG_NAME = re.compile(r"[0-9]+_stats\.json|cache-.*\.arrow")
_NUMBERED_SHARD = re.compile(r"-[0-9]+-of-[0-9]+|(?<![0-9])0[0-9]{2,}\.(?:tar|tgz|parquet|arrow)")
_SPLIT_WORD = re.compile(r"(?<![a-z])(train(?:ing)?|val(?:id|idation)?|dev|test(?:ing)?|eval(?:uation)?)(?![a-z])")
_BEFORE_NUMBER = re.compile(r"(.+?)-[0-9]+(?:-of-[0-9]+|\.)")


class ShardFile(NamedTuple):
    """`split` is what its name or folder says. `names_pictures_beside_it` is true of a `metadata.csv` or its like."""

    path: Path
    split: str | None = None
    names_pictures_beside_it: bool = False


class ShardFiles(NamedTuple):
    """`passed_over` are other files of a folder that may hold captions."""

    files: list[ShardFile]
    passed_over: tuple[Path, ...] = ()

    def is_plain_folder(self, source: Path) -> bool:
        """Whether the source is a folder of pictures with sidecars."""
        return self.files == [ShardFile(source)] and source.is_dir() and not is_downloaded_folder(source)


def files_of(source: Source) -> ShardFiles:
    """No files for a glob that matches none. A folder of pictures with sidecars counts as one file."""
    path, base = source.path, base_of(source.path)
    if is_glob(path):
        matches = [found.relative_to(base) for found in base.glob(path.relative_to(base).as_posix())]
        paths = _without_logs([base / name for name in matches if not _is_hidden(name)])
        found = ShardFiles(list(map(ShardFile, paths)))
    elif path.is_dir() and not is_downloaded_folder(path) and (in_folder := _in_folder(path)):
        found = in_folder
    else:
        is_numbered = _NUMBERED_SHARD.search(path.name) and not path.is_dir()
        return ShardFiles([ShardFile(path, split_named_by(f"{path.parent.name}/{path.name}") if is_numbered else None)])
    # The folder's own name counts for `train/*.tar`, and for a folder called `train`.
    splits = _splits_of([file.path.relative_to(base.parent).as_posix() for file in found.files])
    return found._replace(files=[file._replace(split=split) for file, split in zip(found.files, splits, strict=True)])


def is_glob(path: Path) -> bool:
    """A file that really has such a name is taken as a file."""
    return not os.path.lexists(path) and bool(re.search(r"[*?[]", path.relative_to(base_of(path)).as_posix()))


def base_of(path: Path) -> Path:
    """A folder itself, or the folder in which a file lies or a glob starts."""
    return next((folder for folder in (path, *path.parents) if os.path.isdir(folder)), path.parent)  # noqa: PTH112


def split_named_by(name: str) -> str | None:
    """`cc3m-validation-0003.tar` and `dev/0003.tar` are `val`. The file's name counts before its folders'."""
    *folders, file = name.lower().split("/")
    words = set(_SPLIT_WORD.findall(file)) or {next(filter(_SPLIT_WORD.fullmatch, reversed(folders)), "")}
    splits = {canonical_split(word.removesuffix("ing")) for word in words - {""}}
    if len(splits) != 1:
        return None
    return "test" if splits <= {"eval", "evaluation"} else splits.pop()


def is_undivided(given: Sequence[Source], found: Sequence[ShardFiles]) -> bool:
    """Hugging Face calls every shard `train` when a dataset has no splits, so that name alone is no split."""
    return not any(source.split for source in given) and all(
        file.split == "train" and _NUMBERED_SHARD.search(file.path.name) and not TAR_NAME.search(file.path.name)
        for shards in found
        for file in shards.files
    )


def is_downloaded_folder(path: Path) -> bool:
    """Whether this is one shard of img2dataset's `files` form."""
    return path.is_dir() and path.with_name(f"{path.name}_stats.json").is_file()


def _splits_of(names: list[str]) -> list[str | None]:
    """Beside `train-00000.tar`, `holdout-00000.tar` names a split too. Alone, it could be the dataset's name."""
    splits = list(map(split_named_by, names))
    if not any(splits):
        return splits
    return [split or _own_split(name) for split, name in zip(splits, names, strict=True)]


def _own_split(name: str) -> str | None:
    *folders, file = name.split("/")[1:]
    prefix = _BEFORE_NUMBER.match(file)
    split = prefix[1] if prefix and prefix[1] not in ("data", "part", "shard") else "".join(folders[-1:])
    return canonical_split(split) if SPLIT_NAME.fullmatch(split) and split != "data" else None


def _in_folder(folder: Path) -> ShardFiles | None:
    """The shards of one kind, or the metadata tables. None if it has neither, or if its pictures have sidecars."""
    found, has_pictures = [], False
    for parent, names, downloaded in _listings(folder):
        stems = {stem for name in names if (stem := PICTURE_NAME.sub("", name)) != name}
        if any(PICTURE_NAME.sub("", name[:-4]) in stems for name in names if name.lower().endswith(".txt")):
            return None
        has_pictures = has_pictures or bool(stems)
        found += downloaded
        found += [parent / name for name in names if SHARD_NAME.search(name) or _TABLE_NAME.search(name)]
    found = _without_logs(found)
    metadata = [path for path in found if _METADATA_NAME.fullmatch(path.name)] if has_pictures else []
    # Among pictures, a table or an archive is more likely their captions or their backup than a shard.
    shards = [path for path in found if not has_pictures or not path.suffix or _NUMBERED_SHARD.search(path.name)]
    kinds = [
        [path for path in shards if TAR_NAME.search(path.name) or not path.suffix],
        [path for path in shards if path.suffix.lower() == ".parquet"],
        [path for path in shards if path.suffix.lower() == ".arrow"],
        shards,
    ]
    chosen = dict.fromkeys(metadata or next(filter(None, kinds), []))
    files = [ShardFile(path, None, bool(metadata)) for path in chosen]
    return ShardFiles(files, tuple(path for path in found if path not in chosen)) if files else None


def _without_logs(paths: list[Path]) -> list[Path]:
    """Sorted, and without the lists that img2dataset and the caches that `datasets` keep beside their shards."""
    logs = {path.with_suffix(".parquet") for path in paths if path.suffix in (".tar", "")}
    return sorted(path for path in paths if path not in logs and not _LOG_NAME.fullmatch(path.name))


def _listings(root: Path) -> Iterator[tuple[Path, list[str], list[Path]]]:
    """Each folder, the names of its files, and its folders that are shards. Datasets built inside it are left out."""
    for parent, children, names in walk_once(root):
        folder, visible = Path(parent), [name for name in children if not _is_hidden(Path(name))]
        downloaded = [folder / name for name in visible if f"{name}_stats.json" in names]
        is_dataset = CONFIG_NAME in names
        children[:] = [
            name
            for name in visible
            if folder / name not in downloaded
            if not (is_dataset and re.fullmatch(r"v[0-9]+|latest|exports|downloads", name))
        ]
        yield folder, [name for name in names if name[0] != "."], downloaded


def _is_hidden(name: Path) -> bool:
    return any((part[0] == "." and part != "..") or part == "__MACOSX" for part in name.parts)
