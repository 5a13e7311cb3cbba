"""Draws annotations on a picture with Pillow."""

import os
import textwrap
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageDraw, ImageFont, ImageOps

from capflow.coco.documents import Record
from capflow.coco.ids import Id
from capflow.coco.shapes import Points, Shape, captions_of, shapes_of
from capflow.errors import DataError, UsageError
from capflow.findings import error, printable

_OPACITY = 110
_NAME_LENGTH = 60
_CAPTION_LENGTH = 1000
_MIN_CAPTION_WIDTH = 320


def draw(
    image: Any, annotations: list[Record], categories: Mapping[Id, Record], size: tuple[float, float]
) -> Image.Image:
    """`size` is the height and width that the annotations were made for; they are scaled to the picture's."""
    picture = _as_rgb(_read(Path(image), size) if isinstance(image, str | os.PathLike) else image)
    height, width = size
    scale = np.array([picture.width / width, picture.height / height] if width > 0 and height > 0 else [1, 1])
    canvas = _Canvas(picture, scale)
    outlines = []
    for shape in shapes_of(annotations, categories):
        canvas.fill(shape)
        outlines.append(shape._replace(mask=None))
    # In layers, so that no mask tints a name and no box crosses one.
    for layer in (canvas.outline, canvas.pose, canvas.name):
        for shape in outlines:
            layer(shape)
    return _with_captions(picture, captions_of(annotations), canvas.font_size)


def _read(path: Path, size: tuple[float, float]) -> Image.Image:
    """Turned by its EXIF orientation, unless the size in the annotations fits only the unturned picture."""
    try:
        with Image.open(path) as stored:
            stored.load()
            upright = ImageOps.exif_transpose(stored)
    except Exception as fault:  # Pillow's parsers raise nearly every type on damaged bytes.
        cause = f"cannot be read as a picture ({getattr(fault, 'strerror', None) or fault})"
        raise DataError(error("broken-image", cause, "check the file", file=path)) from None
    return stored if stored.size == size[::-1] != upright.size else upright


def _as_rgb(image: Any) -> Image.Image:
    picture = image if isinstance(image, Image.Image) else _from_array(np.asarray(image))
    if picture.mode.startswith("I;16"):
        picture = Image.fromarray((np.asarray(picture) >> 8).astype(np.uint8))
    picture = picture.convert("RGB")
    picture.info.clear()
    return picture


def _from_array(pixels: NDArray[Any]) -> Image.Image:
    if pixels.ndim == 3 and pixels.shape[0] == 3 and pixels.shape[2] > 4:
        pixels = pixels.transpose(1, 2, 0)  # as in a batch
    try:
        return Image.fromarray(pixels)
    except TypeError:
        message = f"the image is {pixels.dtype} {pixels.shape}; give a path, a Pillow image or a uint8 RGB array"
        raise UsageError(message) from None


class _Canvas:
    def __init__(self, picture: Image.Image, scale: Points) -> None:
        self._picture, self._scale = picture, scale
        self._pen = ImageDraw.Draw(picture)
        self._stroke = max(1, round(max(picture.size) / 400))
        self.font_size = max(11, round(max(picture.size) / 50))
        self._font = ImageFont.load_default(self.font_size)
        self._tags: list[tuple[float, float, float, float]] = []

    def _placed(self, points: Points) -> list[float]:
        placed: list[float] = (points * self._scale).ravel().tolist()
        return placed

    def fill(self, shape: Shape) -> None:
        if shape.mask is not None:
            cover = Image.fromarray(shape.mask * np.uint8(_OPACITY)).resize(self._picture.size)
        elif shape.polygons:
            cover = Image.new("L", self._picture.size)
            for polygon in shape.polygons:
                ImageDraw.Draw(cover).polygon(self._placed(polygon), fill=_OPACITY)
        else:
            return
        self._picture.paste(shape.colour, mask=cover)

    def outline(self, shape: Shape) -> None:
        for polygon in shape.polygons:
            self._pen.polygon(self._placed(polygon), outline=shape.colour)
        if shape.box is not None:
            self._pen.rectangle(self._placed(shape.box), outline=shape.colour, width=self._stroke)

    def pose(self, shape: Shape) -> None:
        for colour, width in (("black", self._stroke + 2), (shape.colour, self._stroke)):
            for bone in shape.bones:
                self._pen.line(self._placed(bone), fill=colour, width=width)
        radius = self._stroke + 2
        for point in shape.visible_points:
            self._pen.circle(self._placed(point), radius, fill="white", outline="black")
        for point in shape.hidden_points:
            self._pen.circle(self._placed(point), radius, fill="black", outline="white")

    def name(self, shape: Shape) -> None:
        text = printable(shape.name.strip())[:_NAME_LENGTH]
        if not text:
            return
        anchors = [shape.box] if shape.box is not None else [*shape.polygons, shape.visible_points]
        points = np.concatenate(anchors)
        x, y = self._placed(points.min(axis=0)) if len(points) else (0, 0)
        width, height = self._font.getlength(text) + 4, self.font_size + 3
        x = max(0, min(x, self._picture.width - width))
        y = max(0, min(y, self._picture.height) - height)
        # Step down past other names, but not so far that it is unclear whose this is.
        free = (y + step * height for step in range(3) if self._is_free(x, y + step * height, width, height))
        y = next(free, y)
        self._tags.append((x, y, x + width, y + height))
        self._pen.rectangle((x, y, x + width, y + height - 1), fill=shape.colour)
        self._pen.text((x + 2, y), text, fill="black", font=self._font)

    def _is_free(self, x: float, y: float, width: float, height: float) -> bool:
        return y + height <= self._picture.height and not any(
            left < x + width and x < right and top < y + height and y < bottom
            for left, top, right, bottom in self._tags
        )


def _with_captions(picture: Image.Image, captions: list[str], font_size: int) -> Image.Image:
    if not captions:
        return picture
    font_size += 2
    width, line_height = max(picture.width, _MIN_CAPTION_WIDTH), round(font_size * 1.4)
    font = ImageFont.load_default(font_size)
    lines = []
    for caption in (printable(caption[:_CAPTION_LENGTH]) for caption in captions):
        fitting = (width - 3 * font_size) * len(caption) / max(font.getlength(caption), 1)
        lines += textwrap.wrap(caption, max(int(fitting * 0.95), 8), subsequent_indent="    ")
    sheet = Image.new("RGB", (width, picture.height + line_height * len(lines) + font_size), "white")
    sheet.paste(picture)
    pen = ImageDraw.Draw(sheet)
    for number, line in enumerate(lines):
        pen.text((font_size // 2, picture.height + font_size // 2 + number * line_height), line, "black", font)
    return sheet
