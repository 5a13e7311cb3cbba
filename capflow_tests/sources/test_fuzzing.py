"""Whatever a reader is given, the outcome is a sound table or an error finding."""

import gzip
import io
import json
import os
import random
import zipfile
from contextlib import suppress

import pytest

from capflow.config.values import Source
from capflow.errors import DataError
from capflow.prepro.verbatim_reader import read_verbatim
from capflow_tests.effort import examples
from capflow_tests.sources.reading import read_captions
from capflow_tests.sources.samples import FORMS, TEXT_FORMS, coco, codes, delimited, karpathy, parquet, workbook

ROUNDS = int(os.environ.get("CAPFLOW_FUZZ_ROUNDS", examples(40)))
SPLICES = [*(bytes([byte]) for byte in b'",;|\t\n\r[]{}:\\#\0\xff '), b"null", b"1e999", b"\\ud800", b"\xef\xbb\xbf"]
VALUES = [None, True, 0, 1, -1, 1.5, 7.0, 1e300, 10**30, "", " ", "1", "a.jpg", "A cat sat", "\0", "val", "../x"]
VALUES += [[], [[]], ["a", "b"], ["a", None], {}, {"path": 3}, {"raw": "A dog ran"}, [{"tokens": ["a"]}]]
NAMES = ["id", "image_id", "image", "file_name", "filename", "filepath", "caption", "captions", "caption_id", "split"]
NAMES += ["width", "sentences", "tokens", "raw", "sentid", "images", "annotations", "", "é x"]
CELLS = ["", " ", "a.jpg", "b.png#1", "007", "7", "A cat sat down", "x", "train", '"', "['a', 2]", '["a b"]', "a\nb"]


def assert_sound(path, **options):
    reading = read_captions([Source(path)], **options)
    assert all(finding.file and str(finding).encode() for finding in reading.findings)
    table = reading.table
    if table is None:
        assert codes(reading, "error")
        return
    table.images.validate(full=True)
    table.captions.validate(full=True)
    assert table.caption_counts.sum() == len(table.captions) == len(table.tokens)
    assert min(table.caption_counts.min(), table.tokens.lengths.min()) > 0
    for column in (table.images["key"], table.images["id"], table.captions["id"]):
        assert (column.null_count, len(column.unique())) == (0, len(column))


def mutated(data, rng):
    data = bytearray(data)
    for _ in range(rng.choice([1, 1, 2, 5])):
        at, other = rng.randrange(len(data) + 1), rng.randrange(len(data) + 1)
        piece = rng.choice([b"", rng.choice(SPLICES), rng.randbytes(1), data[other : other + 20]])
        data[at : at + rng.choice([0, 1, len(piece), 10])] = piece
    return bytes(data)


def reshaped(value, rng):
    if rng.random() < 0.05:
        return rng.choice(VALUES)
    if isinstance(value, list):
        return [reshaped(item, rng) for item in value for _ in range(rng.choice([1] * 12 + [0, 2]))]
    if isinstance(value, dict):
        extra = {rng.choice(NAMES): rng.choice(VALUES)} if rng.random() < 0.2 else {}
        return {name: reshaped(item, rng) for name, item in value.items() if rng.random() > 0.05} | extra
    return value


@pytest.mark.parametrize("form", [*FORMS, "gzip"])
def test_mutated_bytes(save, form):
    rng, data = random.Random(form), FORMS.get(form) or gzip.compress(FORMS["csv"], mtime=0)
    for _ in range(ROUNDS):
        assert_sound(save(mutated(data, rng)))


def test_mutated_workbook_parts(save):
    rng, original = random.Random(0), zipfile.ZipFile(io.BytesIO(FORMS["xlsx"]))
    for _ in range(ROUNDS):
        file, damaged = io.BytesIO(), rng.choice([name for name in original.namelist() if name.startswith("xl/w")])
        with zipfile.ZipFile(file, "w") as archive:
            for name in original.namelist():
                archive.writestr(name, mutated(original.read(name), rng) if name == damaged else original.read(name))
        assert_sound(save(file.getvalue()))


DOCUMENTS = {
    "coco": coco(),
    "karpathy": {
        "images": [karpathy(["a", "b"], ["c"], imgid=n, split="val", filepath=f"{n}")["images"][0] for n in (1, 2)]
    },
    **{form: json.loads(TEXT_FORMS[form]) for form in ("neuraltalk2", "under a key", "mapping")},
}


@pytest.mark.parametrize("form", DOCUMENTS)
def test_reshaped_json(save, form):
    rng = random.Random(form)
    for _ in range(2 * ROUNDS):
        path = save(json.dumps(reshaped(DOCUMENTS[form], rng)))
        assert_sound(path)
        with suppress(DataError):
            table, _ = read_verbatim(path)
            assert table.caption_counts.sum() == len(table.tokens)


def _columns(rows):
    return {name: [row[at] for row in rows[1:]] for at, name in enumerate(rows[0])}


WRITERS = {
    "csv": delimited,
    "tsv": lambda rows: "\n".join(map("\t".join, rows)),
    "xlsx": workbook,
    "parquet": lambda rows: parquet(_columns(rows)),
    "json lines": lambda rows: "\n".join(json.dumps(dict(zip(rows[0], row, strict=True))) for row in rows[1:]),
}


@pytest.mark.parametrize("form", WRITERS)
def test_generated_tables(save, form):
    rng = random.Random(form)
    for _ in range(ROUNDS):
        width = rng.randint(1, 4)
        rows = [rng.choices(NAMES, k=width), *(rng.choices(CELLS, k=width) for _ in range(rng.randint(0, 4)))]
        lists = [Source(save("\n".join(rng.choices(CELLS, k=3)), name), name) for name in ("train", "val")]
        choice = {"image_column": rng.choice([*rows[0], "1"]), "caption_columns": [rng.choice([*rows[0], "2"])]}
        assert_sound(save(WRITERS[form](rows)), **rng.choice([{}, {}, choice, {"split_lists": lists}]))


def test_generated_folders(save, tmp_path):
    rng = random.Random(0)
    for number in range(ROUNDS):
        for name in rng.sample(
            ["a.jpg", "a.png", "a.txt", "a.jpg.txt", "b/ .JPG", "b/ .txt", "c.txt/d.jpg", ".txt"], 4
        ):
            save(mutated(b"A cat sat\nA dog ran", rng), f"{number}/{name}")
        assert_sound(tmp_path / str(number))
