"""Small datasets in which a picture's pixels and its captions both tell its number."""

import json
import random
from itertools import chain, islice, repeat

import numpy as np
from PIL import Image

from capflow_tests.building import build

SIZE = 8
FIRST_ID = 100
CAPTION_COUNTS = (1, 5, 7, 2)


def pixels_of(number):
    return np.random.default_rng(number).integers(256, size=(SIZE, SIZE, 3), dtype=np.uint8)


def captions_of(number):
    return [f"picture n{number} view v{view}" + " again" * view for view in range(CAPTION_COUNTS[number % 4])]


def split_of(number):
    return {0: "val", 1: "test", 2: "restval"}.get(number % 9, "train")


def write_album(folder, numbers):
    (folder / "photos" / "a").mkdir(parents=True, exist_ok=True)
    images = []
    for number in numbers:
        Image.fromarray(pixels_of(number)).save(folder / "photos" / "a" / f"{number}.png")
        sentences = [{"raw": f"{text.capitalize()}, café.", "tokens": text.split()} for text in captions_of(number)]
        place = {"filepath": "a", "filename": f"{number}.png", "split": split_of(number)}
        images.append({**place, "cocoid": FIRST_ID + number, "sentences": sentences})
    (folder / "album.json").write_text(json.dumps({"images": images}))


def build_album(folder, numbers=range(30), **settings):
    write_album(folder, numbers)
    usual = {"images": ["photos"], "image_size": SIZE, "vocab": "word:0", "learn_from": "all"}
    return build(folder, captions=["album.json"], **usual | settings)


def assert_matches(vocab, image_id, picture, token_rows):
    number = int(image_id) - FIRST_ID
    assert np.array_equal(picture, pixels_of(number).transpose(2, 0, 1))
    assert {vocab.decode(row) for row in token_rows} <= set(captions_of(number))


def take(batches, count):
    return list(islice(chain.from_iterable(repeat(batches)), count))


def plain(batch):
    """A batch of arrays or tensors, in a form that `==` compares."""
    return [None if field is None else field.tolist() for field in batch]


def noisy(picture):
    """A transform that shows the picture's sum, and a draw from each of the three global generators."""
    import torch

    draws = [random.random(), np.random.random(), torch.rand((), dtype=torch.float64).item()]
    return torch.tensor([picture.sum().item(), *draws], dtype=torch.float64)
