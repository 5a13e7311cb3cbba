"""tiny_coco as a careless delivery: with generated swapped captions, disguised copies and junk."""

import json
import shutil
from typing import NamedTuple

from PIL import Image, ImageOps

from capflow_tests.curation.selecting import write_csv

JUNK_CAPTIONS = ["<p>Bread &amp; jam</p>", "IMG_2041.JPG", "Click here to enlarge"]
_DISGUISES = {
    "resized": lambda picture: picture.resize((picture.width // 2, picture.height // 2)),
    "mirrored": lambda picture: ImageOps.mirror(picture).reduce(2),
    "cropped": lambda picture: ImageOps.crop(picture, (picture.width // 12, picture.height // 12)),
    "padded": lambda picture: ImageOps.expand(picture.reduce(2), 16, "white"),
}


class Planted(NamedTuple):
    """`copies` gives each copy's original. `swapped` are pairs of an image and another image's caption."""

    originals: list[str]
    copies: dict[str, str]
    junk_pictures: list[str]
    swapped: list[tuple[str, str]]


def plant(tiny_coco, folder, count=50):
    """Write `captions.csv` and `photos` with the first `count` pictures of val2017."""
    coco = json.loads((tiny_coco / "annotations/captions_val2017.json").read_bytes())
    names = {image["id"]: image["file_name"] for image in sorted(coco["images"], key=lambda each: each["id"])[:count]}
    rows = [
        (names[each["image_id"]], each["caption"].strip()) for each in coco["annotations"] if each["image_id"] in names
    ]
    originals, last_captions = list(names.values()), dict(rows)
    (photos := folder / "photos").mkdir()
    for name in originals:
        shutil.copy(tiny_coco / "val2017" / name, photos)

    copies = {f"{kind}.jpg": name for kind, name in zip(_DISGUISES, originals, strict=False)}
    for (copy, name), disguise in zip(copies.items(), _DISGUISES.values(), strict=True):
        disguise(Image.open(photos / name).convert("RGB")).save(photos / copy, quality=90)
        rows.append((copy, f"{last_captions[name].rstrip('.')}, seen again."))
    junk = {
        "spacer.png": Image.new("RGB", (1, 1)),
        "white.png": Image.new("RGB", (300, 200), "white"),
        "banner.png": Image.open(photos / originals[4]).resize((640, 40)),
    }
    for name, picture in junk.items():
        picture.save(photos / name)
        rows.append((name, "A part of the page."))
    swapped = [(originals[n], last_captions[originals[-n]]) for n in range(1, 6)]
    write_csv(
        folder / "captions.csv", [("image", "caption"), *rows, *swapped, *zip(originals, JUNK_CAPTIONS, strict=False)]
    )
    return Planted(originals, copies, list(junk), swapped)
