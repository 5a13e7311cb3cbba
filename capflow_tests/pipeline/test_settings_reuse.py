"""Whatever changes, a build that reuses stage outputs equals one that starts without `.capflow/`."""

import csv
import json
import random
import shutil
from typing import NamedTuple

import pytest
from PIL import Image

from capflow.config.file import save_settings
from capflow.config.settings import Settings
from capflow.errors import CapflowError
from capflow.files import sha256_of
from capflow.pipeline.stamps import read_stage_findings
from capflow.pipeline.workspace import Workspace
from capflow.versions.manifest import read_manifest
from capflow_tests.building import build, run_stages
from capflow_tests.scenes import caption_of, write_json, write_pictures
from capflow_tests.vocab.tiny_tokenizer import save_tokenizer

IMAGES = 24
BASE = {
    "captions": ["../a.csv", "../b.csv"],
    "images": ["../photos"],
    "image_size": 8,
    "split": "train=0.5,val=0.25,test=0.25",
    "vocab": "bpe:30",
}


class Change(NamedTuple):
    """A value for one setting, and the other settings without which it would change nothing."""

    value: object
    given: dict = {}  # noqa: RUF012
    needs_model: bool = False


# Each of these must change what a build makes, or else its test could not fail.
CHANGES = {
    "captions": [Change(["../a.csv"]), Change(["../a.csv"], {"captions": ["../a.csv", "../a.csv"]})],
    "images": [
        Change(["../others"]),
        Change(None),
        Change(
            ["train=../photos", "val=../others"],
            {
                "captions": ["train=../a.csv", "test=../b.csv"],
                "images": ["train=../photos", "val=../others", "../third"],
                "split": None,
            },
        ),
    ],
    "annotations": [Change(["../boxes.json"])],
    "maps": [Change([{"path": "../map.txt", "classes": 1}], {"maps": [{"path": "../map.txt"}]})],
    "image_column": [Change("twin")],
    "caption_columns": [Change(["remark"])],
    "id_column": [Change("twin")],
    "sidecar": [Change("whole", {"captions": ["../notes"]})],
    "encoding": [Change("cp1252")],
    "tokenizer": [Change("chars")],
    "skip_bad": [Change(False, {"skip_bad": True, "captions": ["../a.csv", "../faulty.csv"]})],
    # These images have no addresses, so nothing is asked for. The tests of downloads go on from here.
    "download": [Change(True, {"images": None})],
    "image_size": [Change(4), Change(0)],
    "image_fit": [Change("crop")],
    "where": [Change(["scene > 0"]), Change(["scene > 1"], {"where": ["scene > 0"], "images": None})],
    "exclude": [Change(["../second.txt"]), Change(None, {"exclude": ["../second.txt"]})],
    "corrections": [Change(["../corrections.csv"])],
    "rule": [Change(["../rules.py:shorter"])],
    "duplicates": [Change("merge", {"captions": ["../a.csv", "../copies.csv"]})],
    "decontaminate": [Change(["../photos/100.png"])],
    "embed": [Change("../model", needs_model=True)],
    "features": [Change("../model", needs_model=True)],
    "split": [Change("train=0.75,test=0.25")],
    "split_lists": [Change(["train=../first.txt", "test=../second.txt"], {"split": None})],
    "split_method": [Change("linear")],
    "seed": [Change(7)],
    "group_by": [Change("scene")],
    "stratify_by": [Change("scene")],
    "restval": [Change("val", {"captions": ["train=../a.csv", "restval=../b.csv"], "split": None})],
    "leaks": [Change("drop", {"captions": ["train=../a.csv", "test=../copies.csv"], "split": None})],
    "vocab": [Change("word:1"), Change("hf:../tokenizer", needs_model=True)],
    "learn_from": [Change("all")],
    "vocab_from": [Change("../info.json")],
    "extend_vocab": [Change(True, {"vocab_from": "../info.json"})],
    "max_length": [Change(3), Change("auto")],
    "exports": [Change(["coco"])],
}
# These say when and where a build runs, and must change nothing that it makes. The cluster tests cover `dask`.
HARMLESS = {
    "name": [Change("other")],
    "schedule": [Change("0 2 * * *")],
    "timezone": [Change("Europe/Paris")],
    "watch": [Change(True)],
    "workers": [Change(1)],
    "memory": [Change("1GB")],
    "dask": [],
    "allow_hosts": [Change(["photos.test"])],
    "download_connections": [Change(1)],
    "download_timeout": [Change(1)],
    "download_max_mb": [Change(1)],
}


def write_table(path, numbers, caption=caption_of):
    with path.open("w", encoding="utf-8", newline="") as file:
        rows = [[f"{n}.png", f"{n + 1}.png", caption(n), f"Café number {n % 5}.", n % 3] for n in numbers]
        csv.writer(file).writerows([["image", "twin", "caption", "remark", "scene"], *rows])


@pytest.fixture
def inputs(tmp_path, monkeypatch):
    monkeypatch.setattr("capflow.records.shard.SHARD_CAPTIONS", IMAGES // 2)
    write_pictures(tmp_path / "photos", range(IMAGES + 8))
    for name, turn in [("others", Image.Transpose.ROTATE_180), ("third", Image.Transpose.FLIP_TOP_BOTTOM)]:
        (tmp_path / name).mkdir()
        for path in (tmp_path / "photos").iterdir():
            Image.open(path).transpose(turn).save(tmp_path / name / path.name)
    shutil.copy(tmp_path / "photos/0.png", tmp_path / "photos/100.png")
    write_table(tmp_path / "a.csv", range(IMAGES // 2), lambda n: f"{caption_of(n)} Café.")
    write_table(tmp_path / "b.csv", range(IMAGES // 2, IMAGES))
    write_table(tmp_path / "copies.csv", [100, IMAGES])
    write_table(tmp_path / "faulty.csv", [IMAGES, IMAGES + 1], lambda n: caption_of(n) * (n % 2))
    (tmp_path / "notes").mkdir()
    for n in range(IMAGES):
        (tmp_path / f"notes/{n}.txt").write_text(f"{caption_of(n)}\nA second line.\n")
    (tmp_path / "first.txt").write_text("".join(f"{n}.png\n" for n in range(5, IMAGES)))
    (tmp_path / "second.txt").write_text("".join(f"{n}.png\n" for n in range(5)))
    (tmp_path / "corrections.csv").write_text(f"image,caption,new_caption\n13.png,{caption_of(13)},A red dot.\n")
    (tmp_path / "rules.py").write_text("def shorter(captions):\n    return captions[1:]\n")
    (tmp_path / "map.txt").write_text("photos/0.png\t0\nphotos/1.png\t1\n")
    write_json(tmp_path / "info.json", {"ix_to_word": {"1": "a", "2": "red", "3": "UNK"}})
    boxes = [{"id": 1, "image_id": 1, "category_id": 1, "bbox": [0, 0, 5, 5], "area": 25}]
    listed = {"images": [{"id": 1, "file_name": "1.png"}], "categories": [{"id": 1, "name": "spot"}]}
    write_json(tmp_path / "boxes.json", listed | {"annotations": boxes})
    return tmp_path


def outcome(folder):
    """What a build leaves for its user, or why it stops."""
    try:
        run_stages(folder)
    except CapflowError as fault:
        return str(fault).replace(str(folder), "DIR")
    return results_in(folder)


def results_in(folder):
    workspace = Workspace(folder)
    assert workspace.is_current()
    manifest = read_manifest(folder / "latest")
    files = {name: sha256_of(folder / "latest" / name) for name in manifest.files if name != "findings.json"}
    exported = {
        path.name: sha256_of(path)
        for form in workspace.settings.exports
        for path in (folder / "exports" / form).glob("[!.]*")
    }
    maps = [read_stage_findings(workspace.stage_folder(name)).found for name in workspace.stages if "map" in name]
    return files, manifest.counts, manifest.dropped, exported, maps


def outcome_both_ways(folder):
    bare = folder.with_name("bare")
    shutil.rmtree(bare, ignore_errors=True)
    shutil.copytree(folder, bare, symlinks=True, ignore=shutil.ignore_patterns(".capflow"))
    reusing = outcome(folder)
    assert reusing == outcome(bare)
    return reusing


def test_every_setting_is_covered():
    assert sorted([*CHANGES, *HARMLESS]) == sorted(Settings.__struct_fields__)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("key", "change"),
    [
        pytest.param(key, change, id=f"{key}-{number}")
        for key, changes in (CHANGES | HARMLESS).items()
        for number, change in enumerate(changes)
    ],
)
def test_one_setting(inputs, key, change, request):
    if change.value == "../model":
        shutil.copytree(request.getfixturevalue("tiny_model"), inputs / "model")
    if change.value == "hf:../tokenizer":
        save_tokenizer(inputs / "tokenizer")
    before = results_in(folder := build(inputs / "data", **BASE | change.given))
    save_settings(folder, {key: change.value})
    if key in HARMLESS:
        assert outcome(folder) == before
    else:
        assert outcome_both_ways(folder) != before


def edit_an_input(inputs, chance):
    kind, number = chance.randrange(4), chance.randrange(IMAGES)
    if kind == 0:
        write_table(inputs / "b.csv", chance.sample(range(IMAGES // 2 - 2, IMAGES + 6), 12))
    elif kind == 1:
        write_table(inputs / "a.csv", range(IMAGES // 2), lambda n: caption_of(n, n == number % 12))
    elif kind == 2:
        Image.open(inputs / f"third/{number}.png").save(inputs / f"photos/{number}.png")
    else:
        (inputs / "second.txt").write_text("".join(f"{n}.png\n" for n in range(1 + number % 5)))


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(3))
def test_random_sequences_of_settings_and_edits(inputs, seed):
    chance = random.Random(seed)
    steps = [(key, change) for key, changes in CHANGES.items() for change in changes if not change.needs_model]
    random.Random(0).shuffle(steps)
    folder, published = build(inputs / "data", **BASE), 0
    for key, change in steps[seed::3]:
        save_settings(folder, json.loads(json.dumps(change.given | {key: change.value})))
        if chance.random() < 0.6:
            edit_an_input(inputs, chance)
        if isinstance(outcome_both_ways(folder), str):
            save_settings(folder, dict.fromkeys(CHANGES) | BASE)
        else:
            published += 1
    assert published > len(steps) // 6
