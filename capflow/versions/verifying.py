"""Checking a version's files against its manifest."""

from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from capflow.files import sha256_of
from capflow.findings import Finding, error
from capflow.versions.manifest import FileRecord, read_manifest

_REMEDY = "restore it from a copy, or run `capflow build` to publish a whole version"


def verify_version(version_folder: Path) -> list[Finding]:
    files = read_manifest(version_folder).files
    with ThreadPoolExecutor() as threads:
        faults = threads.map(_fault, (version_folder / name for name in files), files.values())
        return [fault for fault in faults if fault]


def _fault(path: Path, record: FileRecord) -> Finding | None:
    if not path.is_file():
        return error("missing-file", f"the file is gone; {_REMEDY}", file=path)
    if (size := path.stat().st_size) != record.size:
        return error("damaged-file", f"it has {size:,} bytes in place of {record.size:,}; {_REMEDY}", file=path)
    if sha256_of(path) != record.sha256:
        return error("damaged-file", f"its contents differ from those published; {_REMEDY}", file=path)
    return None
