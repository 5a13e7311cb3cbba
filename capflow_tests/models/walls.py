"""A dataset of coloured walls, each with a caption that the tiny model understands."""

from itertools import cycle

from capflow.versions.manifest import read_manifest
from capflow_tests.building import build
from capflow_tests.models.tiny_model import COLOURS, picture_of
from capflow_tests.scenes import write_json


class Walls:
    def __init__(self, root):
        self.root, self.photos, self.captions = root, root / "photos", {}
        self.photos.mkdir()
        for number, colour in zip(range(12), cycle(COLOURS)):
            self.add(f"{number}.png", picture_of(colour, number), f"a {colour} wall")

    def add(self, name, picture, caption="a wall"):
        picture.save(self.photos / name)
        self.captions[name] = caption

    def build(self, name="data", **settings):
        listed = [{"file_path": path, "captions": [caption]} for path, caption in self.captions.items()]
        middle = min(6, len(listed) - 1)
        halves = [write_json(self.root / "a.json", listed[:middle]), write_json(self.root / "b.json", listed[middle:])]
        given = {"captions": halves, "images": [self.photos], "image_size": 8, "vocab": "word:0"}
        return build(self.root / name, **given | settings)


def files_of(folder, store):
    files = read_manifest(folder / "latest").files
    return {name: record.sha256 for name, record in files.items() if name.startswith(f"{store}/")}
