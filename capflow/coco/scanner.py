"""Walks the text of a COCO file once, in constant memory, and hands on its records a block at a time."""

import json
import re
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import msgspec
import numpy as np
from numpy.typing import NDArray

from capflow.records.tokens import offsets_of

SECTIONS = ("images", "annotations", "categories")
# Small enough that a block and the objects made from it stay in the processor's cache.
BLOCK_SIZE = 1 << 20
MAX_VALUE_SIZE = 1 << 28

_SPACE = re.compile(r"[ \t\r\n]*")
_RECORD_OPENING = re.compile(r'\{\s*"[^"]{0,100}"')
# A value that ends or fails this near the end of the window may only be cut short.
_LOOKAHEAD = 32


class Fields(msgspec.Struct, gc=False):
    """The fields that are indexed. The rest of a record stays text until it is asked for."""

    id: Any = None
    image_id: Any = None
    category_id: Any = None
    area: Any = None
    iscrowd: Any = 0
    bbox: Any = None
    width: Any = None
    height: Any = None


class Block(NamedTuple):
    """Consecutive records as UTF-8, each followed by a comma, and where in `text` each starts."""

    text: bytes | memoryview
    starts: NDArray[np.int64]
    fields: list[Fields]


class MalformedError(Exception):
    """What is wrong with the text, and at which character."""

    def __init__(self, code: str, cause: str, remedy: str, offset: int) -> None:
        super().__init__(cause)
        self.code, self.remedy, self.offset = code, remedy, offset


_decode_fields = msgspec.json.Decoder(list[Fields]).decode
_decode_raw = msgspec.json.Decoder(list[msgspec.Raw]).decode
_decode_one = json.JSONDecoder().raw_decode


class Scanner:
    """A window that slides over the text. `pieces` may be cut anywhere."""

    def __init__(self, pieces: Iterable[str]) -> None:
        self._pieces = iter(pieces)
        self._window = ""
        self._at = 0
        self._passed = 0

    def members(self) -> Iterator[tuple[str, str | Iterator[Block]]]:
        """Each top-level key with its value: blocks of records for a section, and JSON text for anything else.

        Read all of a section's blocks before asking for the next key.
        """
        if self._peek() != "{":
            found = {"": "is empty", "[": "holds a list, as result files do (open those with loadRes)"}
            reason = found.get(self._peek(), "does not hold a JSON object")
            raise self._fault("not-coco", reason, "give a COCO file, with images and annotations")
        self._at += 1
        more = not self._skip("}")
        while more:
            if self._peek() != '"':
                raise self._syntax_fault("Expecting a name in double quotes")
            key = self._value()[0]
            if not self._skip(":"):
                raise self._syntax_fault("Expecting ':' delimiter")
            if key in SECTIONS and self._skip("["):
                yield key, self._blocks(key)
            elif key in SECTIONS and self._peek() not in ("n", ""):
                raise self._fault("not-coco", f'"{key}" is not a list', "make it a list of records")
            else:
                yield key, self._value()[1]
            more = self._goes_on("}")
        if self._peek():
            raise self._syntax_fault("Extra data")

    def _blocks(self, section: str) -> Iterator[Block]:
        more, count = not self._skip("]"), 0
        while more:
            self._peek()
            self._fill(BLOCK_SIZE)
            block = self._guessed_block()
            if block is None:
                block, more = self._exact_block(section, count)
            count += len(block.fields)
            yield block

    def _guessed_block(self) -> Block | None:
        """The fast way: guess where a later record starts, by looking for the current record's first key.

        If the guess is wrong, the text up to it is not valid JSON, and the result is None.
        """
        opening = _RECORD_OPENING.match(self._window, self._at)
        if not opening:
            return None
        cut = self._window.rfind(opening[0], self._at + 1, self._at + 2 * BLOCK_SIZE)
        while cut > 0 and ":" in self._window[cut - 2 : cut]:
            cut = self._window.rfind(opening[0], self._at + 1, cut)
        if cut < 0:
            return None
        data = f"[{self._window[self._at : cut]}{{}}]".encode()
        try:
            fields = _decode_fields(data)[:-1]
        except (ValueError, RecursionError):
            return None
        self._at = cut
        codes = np.frombuffer(data, np.uint8)
        braces = np.flatnonzero(codes == ord("{"))[:-1]
        # A record starts at a brace that follows no colon. With one such brace per record, those are the starts.
        starts = braces[(codes[braces - 1] != ord(":")) & (codes[braces - 2] != ord(":"))]
        if len(starts) == len(fields):
            return Block(memoryview(data)[1:-3], starts - 1, fields)
        return _joined(_decode_raw(data)[:-1], fields)

    def _exact_block(self, section: str, count: int) -> tuple[Block, bool]:
        """A record at a time, with the standard parser: it finds the list's end, takes NaN, and places faults."""
        texts: list[bytes] = []
        fields: list[Fields] = []
        more, stop = True, self._passed + self._at + BLOCK_SIZE
        while more and self._passed + self._at < stop:
            record, text = self._value()
            if not isinstance(record, dict):
                raise self._fault("not-coco", f"{section}[{count + len(texts)}] is not a record", "remove it")
            texts.append(text.encode())
            fields.append(Fields(*map(record.get, Fields.__struct_fields__)))
            more = self._goes_on("]")
        return _joined(texts, fields), more

    def _value(self) -> tuple[Any, str]:
        self._peek()
        while True:
            fault = None
            try:
                value, end = _decode_one(self._window, self._at)
            except json.JSONDecodeError as found:
                fault, end = found, len(self._window) if found.msg.startswith("Unterminated") else found.pos
            except (RecursionError, ValueError):
                cause = "a value is nested too deeply, or holds a number of thousands of digits"
                raise self._fault("too-large", cause, "remove it") from None
            held = len(self._window) - self._at
            if end > len(self._window) - _LOOKAHEAD:
                if held > MAX_VALUE_SIZE:
                    cause = f"one value is over {MAX_VALUE_SIZE >> 20} MB"
                    raise self._fault("too-large", cause, "remove or split it")
                if self._fill(min(2 * held, MAX_VALUE_SIZE) + _LOOKAHEAD):
                    continue
            if fault:
                self._at = fault.pos
                raise self._syntax_fault(fault.msg.removesuffix(" at"))
            text, self._at = self._window[self._at : end], end
            return value, text

    def _goes_on(self, closing: str) -> bool:
        if self._skip(","):
            return True
        if self._skip(closing):
            return False
        raise self._syntax_fault(f"Expecting ',' or '{closing}'")

    def _skip(self, character: str) -> bool:
        found = self._peek() == character
        self._at += found
        return found

    def _peek(self) -> str:
        """The next character that is not white space; empty at the end."""
        while True:
            space = _SPACE.match(self._window, self._at)
            assert space
            self._at = space.end()
            if self._at < len(self._window) or not self._fill(1):
                return self._window[self._at : self._at + 1]

    def _fill(self, size: int) -> bool:
        """Hold `size` characters ahead, if there are so many. Says whether any were added."""
        held, added = len(self._window) - self._at, []
        while held < size and (piece := next(self._pieces, None)) is not None:
            added.append(piece)
            held += len(piece)
        if added:
            self._passed += self._at
            self._window, self._at = "".join([self._window[self._at :], *added]), 0
        return bool(added)

    def _fault(self, code: str, cause: str, remedy: str) -> MalformedError:
        return MalformedError(code, cause, remedy, self._passed + self._at)

    def _syntax_fault(self, reason: str) -> MalformedError:
        if self._at == len(self._window):
            return self._fault("bad-json", "the JSON stops half-way", "copy or export the file again")
        return self._fault("bad-json", f"this is not valid JSON ({reason})", "mend it, or export the file again")


def _joined(texts: list[Any], fields: list[Fields]) -> Block:
    lengths = np.fromiter(map(len, texts), np.int64, len(texts))
    return Block(b",".join([*texts, b""]), offsets_of(lengths + 1)[:-1], fields)
