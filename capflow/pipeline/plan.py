"""The stages that a dataset's settings call for, and what each depends on.

This is all that `status` needs, so it imports none of the code that does the work.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import msgspec

from capflow.config.settings import MapFile, Settings, asset_name, resolve, sources
from capflow.config.values import STANDARD_SPLITS
from capflow.pipeline import checks
from capflow.pipeline.checks import Check
from capflow.versions.folder import latest_version

REPORT_NAME = "report.html"


@dataclass(frozen=True)
class Stage:
    """`kind` names the function that does the work. Raise `version` when that function's output changes.

    `needs` are the stages right before it, and `collects` those further up whose output it also takes.
    `inputs` are files whose contents count. A stage that `carries` starts from the last version.
    """

    name: str
    description: str
    needs: tuple[str, ...] = ()
    collects: tuple[str, ...] = ()
    settings: Mapping[str, Any] = field(default_factory=dict)
    inputs: Mapping[str, Path] = field(default_factory=dict)
    checks: tuple[Check, ...] = ()
    carries: bool = False
    kind: str | None = None
    version: int = 1


def plan_stages(folder: Path, settings: Settings) -> dict[str, Stage]:
    """The stages by name, each after those that it needs."""
    stages = (
        _caption_stages(folder, settings) + _picture_stages(folder, settings) + _annotation_stages(folder, settings)
    )
    stages += _dataset_stages(folder, settings)
    release = Stage(
        "release",
        "A complete version that never changes again, and the `latest` link to it.",
        needs=("splits",),
        collects=tuple(stage.name for stage in stages if stage.name != "raw_images"),
        settings=settings.for_data(),
    )
    report = Stage(
        "report", "One HTML page on the latest version: counts, findings, leaks and a gallery.", ("release",)
    )
    exports = [
        Stage(
            f"export_{form}",
            f"The latest version as {form}, in `exports/{form}`.",
            ("release",),
            settings={"to": form},
            kind="export",
        )
        for form in settings.exports
    ]
    return {stage.name: stage for stage in [*stages, release, report, *exports, *_map_stages(folder, settings)]}


def roots_differ(folder: Path, settings: Settings) -> bool:
    return len({root.path for root in sources(settings.images, folder)}) > 1


def imported_vocabulary(folder: Path, settings: Settings) -> Path | None:
    """The file that `vocab_from` means: itself, or that of the dataset or version that it names."""
    if not settings.vocab_from:
        return None
    path = resolve(settings.vocab_from, folder)
    if not path.is_dir():
        return path
    return (latest_version(path) or path) / "vocab.json"


def _files(texts: list[str], folder: Path) -> dict[str, Path]:
    return {text: source.path for text, source in zip(texts, sources(texts, folder), strict=True)}


def _caption_stages(folder: Path, settings: Settings) -> list[Stage]:
    roots = {"roots": [root.split for root in sources(settings.images, folder) if root.split]}
    return [
        Stage(
            "raw_captions",
            "The caption files and split lists, where the user keeps them.",
            settings=settings.pick("captions", "split_lists"),
            inputs=_files(settings.captions + settings.split_lists, folder),
            kind="raw_files",
        ),
        Stage(
            "captions",
            "All sources as one table: a row for each image, and a row with its tokens for each caption.",
            needs=("raw_captions",),
            settings=settings.pick("tokenizer", "image_column", "caption_columns", "encoding", "skip_bad")
            | roots
            | {"roots_differ": roots_differ(folder, settings)},
            checks=checks.CAPTIONS,
        ),
    ]


def _picture_stages(folder: Path, settings: Settings) -> list[Stage]:
    if not settings.images:
        return []
    return [
        Stage(
            "raw_images",
            "The picture files that the captions name.",
            needs=("captions",),
            settings={"images": [f"{root.split} {root.path}" for root in sources(settings.images, folder)]},
        ),
        Stage(
            "images",
            "Every picture decoded once, as square RGB pixels in HDF5 shards, with its digest and perceptual hash.",
            needs=("captions", "raw_images"),
            settings=settings.pick("image_size", "image_fit", "skip_bad"),
            checks=checks.IMAGES,
        ),
    ]


def _annotation_stages(folder: Path, settings: Settings) -> list[Stage]:
    if not settings.annotations:
        return []
    return [
        Stage(
            "raw_annotations",
            "The COCO annotation files, where the user keeps them.",
            settings=settings.pick("annotations"),
            inputs=_files(settings.annotations, folder),
            kind="raw_files",
        ),
        Stage(
            "annotations",
            "A memory-mapped index for each kind of annotation, merged across splits.",
            needs=("raw_annotations",),
            settings={"roots_differ": roots_differ(folder, settings)},
            checks=checks.ANNOTATIONS,
        ),
    ]


def _dataset_stages(folder: Path, settings: Settings) -> list[Stage]:
    imported = imported_vocabulary(folder, settings)
    return [
        Stage(
            "assignment",
            "Each image's split: as supplied, else as in the last version, else placed to approach the shares.",
            needs=("captions", "images") if settings.images else ("captions",),
            settings=settings.split_pins() | settings.pick("split", "restval", "leaks"),
            checks=checks.ASSIGNMENT,
            carries=True,
        ),
        Stage(
            "vocab",
            "Tokens and their ids: as in the last version, else learned from the captions or imported.",
            needs=("assignment",),
            settings=settings.vocab_pins() | settings.pick("vocab", "learn_from", "extend_vocab"),
            inputs={"vocab_from": imported} if imported else {},
            checks=checks.VOCAB,
            carries=True,
        ),
        Stage(
            "labels",
            "`labels.h5` and `info.json`: a row of token ids for each caption, and a range of rows for each image.",
            needs=("assignment", "vocab"),
            settings=settings.pick("max_length"),
            checks=checks.LABELS,
        ),
        Stage(
            "coco_index",
            "A row for each image, tied to its captions, label rows and annotations.",
            needs=("assignment", "labels", *(["annotations"] if settings.annotations else [])),
            checks=checks.COCO_INDEX if settings.annotations else (),
        ),
        Stage(
            "splits",
            "The positions and ids of the images in each split.",
            needs=("coco_index",),
            settings={"names": named_splits(folder, settings)},
            checks=checks.SPLITS,
        ),
    ]


def named_splits(folder: Path, settings: Settings) -> list[str]:
    """The splits that the settings name. A source's records may name more."""
    given = [source.split for source in sources(settings.captions + settings.split_lists, folder) if source.split]
    names = [*STANDARD_SPLITS, *settings.shares.names, *given, settings.restval]
    return list(dict.fromkeys(settings.restval if name == "restval" else name for name in names))


def _map_stages(folder: Path, settings: Settings) -> list[Stage]:
    stems = [asset_name(Path(entry.path).stem) for entry in settings.maps]
    names = [stem if "map" in stem.lower() else f"map_{stem}" for stem in stems]

    def stage(position: int, entry: MapFile) -> Stage:
        return Stage(
            names[position] if names.count(names[position]) == 1 else f"{names[position]}_{position + 1}",
            "A map file of pictures and class ids, with every line checked.",
            settings={"map": msgspec.to_builtins(entry), **settings.pick("encoding")},
            inputs={entry.path: resolve(entry.path, folder)},
            checks=checks.MAP,
            kind="map",
        )

    return [stage(position, entry) for position, entry in enumerate(settings.maps)]
