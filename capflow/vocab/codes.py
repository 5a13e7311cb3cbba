"""BPE codes: the list of merges, in the text form that subword-nmt reads."""

import re
from typing import NamedTuple

from capflow.errors import DataError
from capflow.findings import error

Pair = tuple[str, str]

_HEADER = re.compile(r"#version:\s*0\.([12])(\.0+)*")


class Codes(NamedTuple):
    """Merges, earliest first. Version 0.2 glues `</w>` to a word's last character; in 0.1 it stands alone."""

    merges: list[Pair]
    version: str = "0.2"

    @classmethod
    def parse(cls, text: str) -> "Codes":
        """Read subword-nmt's codes of either version, or fastBPE's, which have no header and a count on each line."""
        lines = text.removeprefix("\ufeff").rstrip("\r\n").split("\n")
        version = None
        if lines[0].startswith("#version:"):
            header = _HEADER.fullmatch(lines[0].strip())
            if not header:
                raise _bad_line(1, lines[0], "only versions 0.1 and 0.2 can be used")
            version = f"0.{header[1]}"
        skipped = 1 if version or lines == [""] else 0
        rows = [line.strip("\r ").split(" ") for line in lines[skipped:]]
        counted = bool(rows) and len(rows[0]) == 3
        for number, row in enumerate(rows, skipped + 1):
            if len(row) != 2 + counted or not all(row) or (counted and not row[2].isdecimal()):
                expected = "two symbols and a count, as the first merge has," if counted else "two symbols"
                remedy = f"it needs {expected} with one space between, so mend or remove it"
                raise _bad_line(number, " ".join(row), remedy)
        return cls([(row[0], row[1]) for row in rows], version or ("0.2" if counted else "0.1"))

    def __str__(self) -> str:
        return "".join([f"#version: {self.version}\n", *(f"{left} {right}\n" for left, right in self.merges)])


def _bad_line(number: int, line: str, remedy: str) -> DataError:
    return DataError(error("bad-vocabulary", f"line {number} of the BPE codes is {line[:40]!r}", remedy))
