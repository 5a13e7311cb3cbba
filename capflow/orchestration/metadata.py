"""Facts and findings as Dagster metadata.

Users' text goes only into text and table values. In Markdown a caption could fetch a remote image.
"""

import base64
from collections.abc import Mapping, Sequence
from typing import Any

import dagster as dg

from capflow.findings import Finding, group_by_code

Metadata = dict[str, dg.MetadataValue[Any]]

Fact = int | float | str | bool | list[dict[str, Any]]

MOST_FINDINGS_OF_A_KIND = 200


def figures_metadata(figures: Mapping[str, Fact | None]) -> Metadata:
    """The fields of a stage's result under the labels that the UI shows."""
    labels = {name: "dagster/row_count" if name == "row_count" else name.replace("_", " ") for name in figures}
    return facts_metadata({labels[name]: figure for name, figure in figures.items() if figure is not None})


def facts_metadata(facts: Mapping[str, Fact]) -> Metadata:
    return {name: _value(fact) for name, fact in facts.items() if fact != []}


def findings_metadata(findings: Sequence[Finding], shown: int | None = MOST_FINDINGS_OF_A_KIND) -> Metadata:
    groups = group_by_code(findings)
    rows = [
        {"code": f.code, "file": f.file, "line": f.line, "where": f.where, "message": f.message}
        for group in groups
        for f in group[:shown]
    ]
    kinds = [{"code": group[0].code, "severity": group[0].severity, "count": len(group)} for group in groups]
    return facts_metadata({"kinds": kinds, "findings": rows})


def picture(jpeg: bytes) -> dg.MarkdownMetadataValue:
    return dg.MetadataValue.md(f"![pictures](data:image/jpeg;base64,{base64.b64encode(jpeg).decode()})")


def _value(fact: Fact) -> dg.MetadataValue[Any]:
    if isinstance(fact, bool):
        return dg.MetadataValue.bool(fact)
    if isinstance(fact, int):
        return dg.MetadataValue.int(fact)
    if isinstance(fact, float):
        return dg.MetadataValue.float(fact)
    if isinstance(fact, str):
        return dg.MetadataValue.text(fact)
    names = [name for name in fact[0] if any(row[name] is not None for row in fact)]
    columns = [dg.TableColumn(name, "int" if isinstance(fact[0][name], int) else "string") for name in names]
    records = [dg.TableRecord({name: "" if row[name] is None else row[name] for name in names}) for row in fact]
    return dg.MetadataValue.table(records, dg.TableSchema(columns))
