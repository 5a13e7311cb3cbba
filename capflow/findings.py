"""What a check found, and how it is shown to people."""

from collections.abc import Iterable
from typing import Literal

import msgspec

Severity = Literal["error", "warning"]


class Finding(msgspec.Struct, frozen=True, gc=False):
    """One fault. `code` is stable, `line` counts from 1, `where` names the record, `message` ends in a remedy."""

    code: str
    severity: Severity
    file: str | None
    line: int | None
    where: str | None
    message: str

    def __str__(self) -> str:
        place = ":".join(str(part) for part in (self.file, self.line) if part is not None)
        record = f" ({self.where})" if self.where and self.line is None and self.where not in self.message else ""
        return printable(f"{place}{': ' if place else ''}{self.severity} {self.code}: {self.message}{record}")


def error(
    code: str, message: str, *, file: object = None, line: int | None = None, where: str | None = None
) -> Finding:
    return Finding(code, "error", None if file is None else str(file), line, where, message)


def warning(
    code: str, message: str, *, file: object = None, line: int | None = None, where: str | None = None
) -> Finding:
    return Finding(code, "warning", None if file is None else str(file), line, where, message)


def errors_in(findings: Iterable[Finding]) -> list[Finding]:
    return [finding for finding in findings if finding.severity == "error"]


def printable(text: str) -> str:
    """Spell out control characters, so that users' text cannot drive a terminal or forge a line."""
    if text.isprintable():
        return text
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)


def group_by_code(findings: Iterable[Finding]) -> list[list[Finding]]:
    """Findings of one kind together, errors first."""
    groups: dict[tuple[str, str], list[Finding]] = {}
    for finding in findings:
        groups.setdefault((finding.severity, finding.code), []).append(finding)
    return sorted(groups.values(), key=lambda group: group[0].severity)


def format_findings(findings: Iterable[Finding], shown: int | None = 5) -> str:
    """The first `shown` findings of each kind, and how many more there are."""
    lines: list[str] = []
    for group in group_by_code(findings):
        lines += map(str, group[:shown])
        if shown is not None and len(group) > shown:
            lines.append(f"  ... and {len(group) - shown:,} more {group[0].code} ({len(group):,} in all)")
    return "\n".join(lines)
