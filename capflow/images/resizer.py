"""Antialiased bilinear resizing to a square: Pillow's filter, run with SIMD where the library for it exists."""

import numpy as np
from PIL import Image

from capflow.images.decoder import Decoded, Pixels, upright
from capflow.images.index import RESIZER, Fit, Resizer

Square = tuple[int, Fit]
_Box = tuple[float, float, float, float]


def squares(picture: Decoded, wanted: list[Square], resizer: Resizer = RESIZER) -> list[Pixels]:
    """The picture upright as (side, side, RGB), once for each side and fit."""
    resize = _with_simd if resizer == "simd" else _with_pillow
    resized = resize(picture.pixels, [(side, _box(picture, fit)) for side, fit in wanted])
    return [upright(pixels, picture.orientation) for pixels in resized]


def _box(picture: Decoded, fit: Fit) -> _Box:
    """Left, top, width and height of what is kept. The last pixels of a shrunk JPEG may be partly padding."""
    width, height = picture.width / picture.shrink, picture.height / picture.shrink
    if picture.orientation >= 5:
        width, height = height, width
    if fit == "squeeze":
        return 0, 0, width, height
    side = min(width, height)
    return (width - side) / 2, (height - side) / 2, side, side


def _with_simd(pixels: Pixels, boxes: list[tuple[int, _Box]]) -> list[Pixels]:
    import cykooz_resizer as simd

    source = simd.ImageData(pixels.shape[1], pixels.shape[0], simd.PixelType.U8x3, pixels.tobytes())
    bilinear = simd.ResizeAlg.convolution(simd.FilterType.bilinear)
    resizer = simd.Resizer()
    resized = []
    for side, box in boxes:
        target = simd.ImageData(side, side, simd.PixelType.U8x3)
        resizer.resize(source, target, simd.ResizeOptions(bilinear, crop_box=simd.CropBox(*box)))
        resized.append(np.frombuffer(target.get_buffer(), np.uint8, side * side * 3).reshape(side, side, 3))
    return resized


def _with_pillow(pixels: Pixels, boxes: list[tuple[int, _Box]]) -> list[Pixels]:
    image = Image.fromarray(pixels)
    return [
        np.asarray(image.resize((side, side), Image.Resampling.BILINEAR, (left, top, left + width, top + height)))
        for side, (left, top, width, height) in boxes
    ]
