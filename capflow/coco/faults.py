"""Names the records whose ids are missing, repeated or lead nowhere."""

from collections.abc import Iterator
from pathlib import Path

from capflow.coco.index import Index, Reference, Section
from capflow.findings import Finding, warning

# Code, place, cause and remedy.
_Fault = tuple[str, str, str, str]

_SINGULAR = {"images": "image", "annotations": "annotation", "categories": "category"}


def count_faults(index: Index) -> int:
    in_sections = sum(len(section.repeated) + len(section.without_id) for section in index.sections.values())
    return in_sections + len(index.image_of.unlisted) + len(index.category_of.unlisted)


def find_faults(index: Index, file: Path | None, each: int | None = None) -> list[Finding]:
    """All of them, or the first `each` of every kind."""
    faults = [fault for section in index.sections.values() for fault in _id_faults(section, each)]
    faults += _reference_faults(index.image_of, "images", each)
    faults += _reference_faults(index.category_of, "categories", each)
    return [warning(code, f"{where} {cause}", remedy, file=file, where=where) for code, where, cause, remedy in faults]


def _id_faults(section: Section, each: int | None) -> Iterator[_Fault]:
    name, singular = section.name, _SINGULAR[section.name]
    for row in section.without_id[:each]:
        yield f"missing-{singular}-id", f"{name}[{row}]", "has no id", "give it a number or text as its id"
    rows = section.repeated[:each]
    codes = section.codes[rows]
    firsts = section.by_id.rows[section.by_id.offsets[section.by_id.places(codes)]]
    for row, value, first in zip(rows, section.ids.values(codes), firsts, strict=True):
        cause = f"has id {value!r:.80}, as {name}[{first}] does"
        yield f"duplicate-{singular}-id", f"{name}[{row}]", cause, f"give each {singular} its own id"


def _reference_faults(reference: Reference, name: str, each: int | None) -> Iterator[_Fault]:
    singular, rows = _SINGULAR[name], reference.unlisted[:each]
    for row, value in zip(rows, reference.ids.column(reference.codes[rows]).tolist(), strict=True):
        if value is None:
            cause, remedy = f"has no {singular}_id", "give it one, or remove it"
        else:
            cause = f'has {singular}_id {value!r:.80}, which is not in "{name}"'
            remedy = f"add the {singular}, or mend the id"
        yield f"unlisted-{singular}", f"annotations[{row}]", cause, remedy
