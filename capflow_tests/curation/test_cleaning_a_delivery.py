"""The steps of the guide on tiny_coco, with generated swapped captions, disguised copies and junk planted in it."""

import csv
import re

import pytest
from PIL import Image

import capflow
from capflow.versions.manifest import read_findings
from capflow_tests.building import build
from capflow_tests.curation.planted import JUNK_CAPTIONS, plant
from capflow_tests.curation.selecting import write_csv
from capflow_tests.models.tiny_model import save_trained_model
from capflow_tests.scenes import splits_of

pytestmark = pytest.mark.slow


def test_all_is_found_and_removed_with_its_reason_while_splits_and_token_ids_stay(models, real_data, tmp_path):
    planted = plant(real_data / "coco/tiny_coco", tmp_path, count=12)
    with (tmp_path / "captions.csv").open(encoding="utf-8", newline="") as file:
        rows = [tuple(row) for row in csv.reader(file)][1:]
    right = [row for row in rows if row not in planted.swapped and row[1] not in JUNK_CAPTIONS]
    right = [(name, text) for name, text in right if name not in planted.junk_pictures]
    # In place of SigLIP, a model that knows the right pairs of the original pictures by heart.
    pairs = [
        (Image.open(tmp_path / "photos" / name).convert("RGB"), text)
        for name, text in right
        if name in planted.originals
    ]
    model = save_trained_model(tmp_path / "model", pairs)

    folder, given = tmp_path / "data", {"captions": ["../captions.csv"], "images": ["../photos"], "image_size": 16}
    first = capflow.open(build(folder, **given, split="train=0.6,val=0.2,test=0.2", max_length=64))
    advice = [re.search("--where '(.*)'", each.remedy) for each in read_findings(first.folder)]
    where = [found[1] for found in advice if found]

    # A dataset has one model, so the two that here share SigLIP's work need one each.
    scored = build(tmp_path / "scored", **given, where=where, embed=model) / "latest"
    suspects = [each for each in read_findings(scored) if each.code == "wrong-caption"]
    doubted = [(name, text) for name, text in rows if any(s.where == name and text[:70] in s.cause for s in suspects)]
    doubted = [(name, text) for name, text in doubted if name in planted.originals]
    # The small model's training differs between processors, and it may doubt a right caption, which a reviewer keeps.
    assert set(planted.swapped) <= set(doubted) and len(doubted) <= len(planted.swapped) + 2
    doubted = [row for row in doubted if row in planted.swapped]
    write_csv(tmp_path / "corrections.csv", [("image", "caption", "new_caption"), *((*row, "") for row in doubted)])

    build(folder, where=where, corrections=["../corrections.csv"], embed="facebook/dinov2-small", duplicates="merge")
    last = capflow.open(folder)
    junk = last.left_out[last.left_out["reason"].str.startswith("where not is_")]
    assert len(junk) == 6 and set(junk["caption"]) >= set(JUNK_CAPTIONS)
    assert set(junk["file_path"]) >= set(planted.junk_pictures)
    assert sorted(last.captions["text"]) == sorted(text for _, text in right)
    assert last.left_out["reason"].value_counts()[["correction", "duplicate"]].tolist() == [5, 4]
    assert sorted(planted.copies.get(name, name) for name in last.images["file_path"]) == planted.originals
    assert splits_of(last).items() <= splits_of(first).items() and last.vocab.tokens == first.vocab.tokens
