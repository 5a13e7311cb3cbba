"""The stamp beside a stage's output: what it was made from, so that the next build can reuse it."""

import hashlib
from pathlib import Path
from typing import Any

import msgspec

from capflow.findings import Finding
from capflow.versions.manifest import FileRecord

STAMP_FORMAT = 1

Fact = int | str | bool | list[dict[str, Any]]


class Stamp(msgspec.Struct, kw_only=True):
    format: int = STAMP_FORMAT
    stage_version: int
    settings: dict[str, Any]
    upstream: dict[str, str]
    inputs: dict[str, str]
    watched: str | None
    carried_from: str | None
    files: dict[str, FileRecord]
    modified: dict[str, int]
    digest: str
    facts: dict[str, Fact]
    notes: list[str]


class StageFindings(msgspec.Struct):
    found: list[Finding]
    dropped: list[Finding]


def digest_of(value: object) -> str:
    return hashlib.sha256(msgspec.json.encode(value, order="sorted")).hexdigest()


def read_stamp(stage_folder: Path) -> Stamp | None:
    """None where there is none that this release can use; the stage is then built again."""
    try:
        stamp = msgspec.json.decode((stage_folder / "stamp.json").read_bytes(), type=Stamp)
    except (FileNotFoundError, ValueError):
        return None
    return stamp if stamp.format == STAMP_FORMAT else None


def read_stage_findings(stage_folder: Path) -> StageFindings:
    return msgspec.json.decode((stage_folder / "findings.json").read_bytes(), type=StageFindings)
