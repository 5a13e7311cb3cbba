"""A contact sheet: pictures in a grid, each above its captions."""

import math
from bisect import bisect_right
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageDraw, ImageFont

from capflow.findings import printable

_CELL = 224
_GAP = 12
_LINE = 16
_MOST_LINES = 3
_MOST_CAPTIONS = 8
# Pillow's own font has little beyond ASCII, so a system font with more scripts comes first.
_FONTS = ("Arial Unicode.ttf", "DejaVuSans.ttf", "NotoSans-Regular.ttf", "arial.ttf")
_CJK_FONTS = ("NotoSansCJK-Regular.ttc", "wqy-zenhei.ttc", "msyh.ttc")

_Font = ImageFont.FreeTypeFont | ImageFont.ImageFont


def contact_sheet(pictures: NDArray[np.uint8] | None, captions: Sequence[Sequence[str]]) -> Image.Image:
    """`pictures` is (B, 3, S, S), or None for captions alone; `captions` has a list for each."""
    shown = [[printable(" ".join(text.split()))[:400] for text in texts[:_MOST_CAPTIONS]] for texts in captions]
    font = _font("".join(text for texts in shown for text in texts))
    cells = [[_wrap(text, font) for text in texts] for texts in shown]
    columns = max(1, len(cells)) if len(cells) <= 6 else max(4, math.isqrt(len(cells)))
    picture_height = 0 if pictures is None else _CELL + 4
    heights = [picture_height + sum(len(lines) * _LINE + 4 for lines in cell) + _GAP for cell in cells]
    tops = np.cumsum([_GAP, *(max(heights[start : start + columns]) for start in range(0, len(cells), columns))])
    sheet = Image.new("RGB", (columns * (_CELL + _GAP) + _GAP, int(tops[-1])), "white")
    draw = ImageDraw.Draw(sheet)
    for number, cell in enumerate(cells):
        left, top = _GAP + number % columns * (_CELL + _GAP), int(tops[number // columns])
        if pictures is not None:
            picture = Image.fromarray(pictures[number].transpose(1, 2, 0))
            sheet.paste(picture.resize((_CELL, _CELL), Image.Resampling.BICUBIC), (left, top))
            draw.rectangle((left - 1, top - 1, left + _CELL, top + _CELL), outline="#d0d0d0")
        top += picture_height
        for position, lines in enumerate(cell):
            for line in lines:
                draw.text((left, top), line, "#555555" if position % 2 else "black", font)
                top += _LINE
            top += 4
    return sheet


def _font(text: str) -> _Font:
    has_cjk = any("\u2e80" <= character <= "\ud7af" for character in text)
    for name in (*_CJK_FONTS, *_FONTS) if has_cjk else _FONTS:
        try:
            return ImageFont.truetype(name, 12)
        except OSError:
            continue
    return ImageFont.load_default(12)


def _wrap(text: str, font: _Font) -> list[str]:
    """Break at spaces where there are any, and end with an ellipsis where the text goes on."""
    lines: list[str] = []
    while text and len(lines) < _MOST_LINES:
        fitting = bisect_right(range(1, len(text) + 1), _CELL - 12.0, key=lambda end: font.getlength(text[:end])) or 1
        if fitting < len(text) and " " in text[: fitting + 1]:
            fitting = text.rindex(" ", 0, fitting + 1)
        lines.append(text[:fitting])
        text = text[fitting:].lstrip()
    if text:
        lines[-1] += "…"
    return lines
