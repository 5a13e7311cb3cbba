"""The steps that look for faults in captions and pictures, shared by a build and by `capflow check`."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

import msgspec
import numpy as np
import pyarrow as pa

from capflow.config.settings import Settings, sources
from capflow.config.values import Source
from capflow.errors import DataError
from capflow.findings import Finding, error
from capflow.images.duplicates import duplicate_groups
from capflow.images.store_builder import check_pictures, size_findings
from capflow.pipeline.sources import read_sources
from capflow.records.caption_table import read_table
from capflow.sources.picture_refs import picture_paths
from capflow.splits.assignment import assign_splits
from capflow.versions.manifest import Manifest
from capflow.versions.verifier import carried_file


class Examination(NamedTuple):
    images: int
    captions: int
    findings: list[Finding]


def examine(
    folder: Path, settings: Settings, previous: tuple[Path, Manifest] | None, progress: Callable[[int, int], None]
) -> Examination:
    """Go as far as a build would, on past every fault that leaves something to look at, and write nothing."""
    reading = read_sources(folder, settings)
    if reading.table is None:
        return Examination(0, 0, reading.findings)
    images, findings = reading.table.images, list(reading.findings)
    try:
        if settings.images:
            paths = locate_pictures(images, sources(settings.images, folder))
            faults, index = check_pictures(paths, settings.workers, progress)
            findings += picture_findings(images, index, faults, paths)
            images = with_pictures(images, index).filter(index["ok"])
        if len(images):
            history, replace = carried_splits(images, settings, previous)
            findings += assign_splits(images, settings, history=history, replace_supplied=replace).findings
    except DataError as fault:
        findings += fault.findings
    return Examination(len(reading.table.images), len(reading.table.captions), findings)


def carried_splits(
    images: pa.Table, settings: Settings, previous: tuple[Path, Manifest] | None
) -> tuple[pa.Table | None, bool]:
    """The assignments to carry over, if any, and whether the split setting replaces supplied splits."""
    replace = settings.split is not None and images["split"].null_count == 0
    if not previous or previous[1].pins.splits != settings.split_pins():
        return None, replace
    version, manifest = previous
    if settings.split and manifest.settings.get("split"):
        # Decided when the setting was made: splits that a source begins to supply later are news, and win.
        replace = manifest.pins.supplied_splits_replaced
    if replace != manifest.pins.supplied_splits_replaced:
        return None, replace
    return read_table(carried_file(version, "assignments.arrow")), replace


def locate_pictures(images: pa.Table, roots: Sequence[Source]) -> list[str]:
    faults = [
        error("missing-folder", "there is no such folder of pictures; correct --images", file=root.path)
        for root in roots
        if not root.path.is_dir()
    ]
    if nameless := images["file_path"].null_count:
        first = images["key"].filter(images["file_path"].is_null())[0].as_py()
        message = f"{nameless:,} images, such as {first}, have no file name; add the names, or leave out --images"
        faults.append(error("no-file-name", message, where=first))
    if faults:
        raise DataError(faults)
    return picture_paths(images, roots)


def picture_findings(images: pa.Table, index: pa.Table, faults: dict[int, Finding], paths: list[str]) -> list[Finding]:
    named = [msgspec.structs.replace(fault, where=images["key"][at].as_py()) for at, fault in faults.items()]
    widths, heights = (np.asarray(images[name].fill_null(0)) for name in ("width", "height"))
    return named + size_findings(index, widths, heights, paths)


def with_pictures(images: pa.Table, index: pa.Table) -> pa.Table:
    """Add what decoding found. Sizes become those of the picture as shown, which is how it is stored."""
    for name in ("width", "height"):
        images = images.set_column(images.column_names.index(name), name, index[name])
    return (
        images.append_column("picture", pa.array(np.arange(len(images))))
        .append_column("duplicate_group", pa.array(duplicate_groups(index)))
        .append_column("sha256", index["sha256"].cast(pa.binary()))
    )


def tolerated(findings: list[Finding]) -> list[Finding]:
    """The findings as they stand under `--skip-bad`, where an error only leaves its record out."""
    return [finding.skipped() for finding in findings]
