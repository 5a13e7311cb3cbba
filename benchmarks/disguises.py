"""Copies of a picture that a perceptual hash does not find."""

import random
from collections.abc import Callable
from pathlib import Path

from PIL import Image, ImageOps


def mirrored(picture: Image.Image, chance: random.Random) -> Image.Image:
    return ImageOps.mirror(picture)


def cropped(picture: Image.Image, chance: random.Random) -> Image.Image:
    """From 5% to 15% is cut from each side."""
    left, top, right, bottom = (round(chance.uniform(0.05, 0.15) * side) for side in picture.size * 2)
    return picture.crop((left, top, picture.width - right, picture.height - bottom))


def padded(picture: Image.Image, chance: random.Random) -> Image.Image:
    """Filled up to a square, or framed."""
    colour = chance.choice(["black", "white", "gray"])
    if picture.width != picture.height and chance.random() < 0.5:
        return ImageOps.pad(picture, (max(picture.size),) * 2, color=colour)
    return ImageOps.expand(picture, round(chance.uniform(0.05, 0.15) * min(picture.size)), colour)


DISGUISES: list[Callable[[Image.Image, random.Random], Image.Image]] = [mirrored, cropped, padded]


def write_copies(photos: list[Path], folder: Path) -> None:
    """Each photo as `original/NAME`, and disguised as `mirrored/NAME` and so on."""
    for kind in ("original", *(disguise.__name__ for disguise in DISGUISES)):
        (folder / kind).mkdir(parents=True, exist_ok=True)
    for photo in photos:
        (folder / "original" / photo.name).write_bytes(photo.read_bytes())
        picture, chance = Image.open(photo).convert("RGB"), random.Random(photo.name)
        for disguise in DISGUISES:
            disguise(picture, chance).save(folder / disguise.__name__ / photo.name, quality=85)
