"""One small dataset in every form, and plain views of what was read."""

import csv
import io
import json

import openpyxl
import pyarrow as pa
import pyarrow.parquet as pq

CAPTIONS = {
    "a.jpg": ["A cat on a mat.", 'A "big" cat, asleep; at home.'],
    "b.jpg": ["Un café très noir.", "A cup of coffee."],
    "sub/c.png": ["一只猫在睡觉", "Two dogs run by."],
}
PAIRS = [(name, text) for name, texts in CAPTIONS.items() for text in texts]


def captions_in(reading):
    table = reading.table
    assert table is not None, reading.findings
    texts, offsets = table.captions["text"].to_pylist(), table.caption_offsets
    return {key: texts[offsets[at] : offsets[at + 1]] for at, key in enumerate(table.images["key"].to_pylist())}


def column(reading, name):
    return reading.table.images[name].to_pylist()


def codes(reading, severity=None):
    return [finding.code for finding in reading.findings if severity in (None, finding.severity)]


def coco(captions=CAPTIONS, first_id=1):
    images = [{"id": at, "file_name": name} for at, name in enumerate(captions, first_id)]
    pairs = [(image["id"], text) for image in images for text in captions[image["file_name"]]]
    annotations = [{"id": at, "image_id": owner, "caption": text} for at, (owner, text) in enumerate(pairs, first_id)]
    return {"images": images, "annotations": annotations}


def karpathy(*token_lists, **fields):
    """One image."""
    return {"images": [{"filename": "a.jpg", "sentences": [{"tokens": tokens} for tokens in token_lists], **fields}]}


def delimited(rows, separator=",", **options):
    text = io.StringIO()
    csv.writer(text, delimiter=separator, **{"lineterminator": "\n", **options}).writerows(rows)
    return text.getvalue()


def workbook(*sheets):
    book, file = openpyxl.Workbook(), io.BytesIO()
    for number, rows in enumerate(sheets):
        sheet = book.create_sheet() if number else book.active
        for row in rows:
            sheet.append(row)
    book.save(file)
    return file.getvalue()


def parquet(columns, **options):
    file = io.BytesIO()
    pq.write_table(pa.table(columns), file, **options)
    return file.getvalue()


def _json(value):
    return json.dumps(value, ensure_ascii=False)


TABLE = [("image", "caption"), *PAIRS]
TEXT_FORMS = {
    "coco": _json(coco()),
    "karpathy": _json(
        {"images": [{"filename": name, "sentences": [{"raw": t} for t in texts]} for name, texts in CAPTIONS.items()]}
    ),
    "neuraltalk2": _json([{"file_path": name, "captions": texts} for name, texts in CAPTIONS.items()]),
    "blip": _json([{"image": name, "caption": text} for name, text in PAIRS]),
    "under a key": _json({"version": 1, "data": [{"image_path": name, "caption_str": text} for name, text in PAIRS]}),
    "images that hold captions": _json({"images": [{"file_name": n, "captions": t} for n, t in CAPTIONS.items()]}),
    "mapping": _json(CAPTIONS),
    "json lines": "".join(_json({"file_name": name, "text": text}) + "\n" for name, text in PAIRS),
    "flickr": "".join(f"{name}#{at}\t{text}\n" for name, texts in CAPTIONS.items() for at, text in enumerate(texts)),
    "csv": delimited(TABLE),
    "tsv": delimited(TABLE, "\t"),
    "pipes": delimited(TABLE, "|"),
    "semicolons": delimited(TABLE, ";"),
    "no header": delimited(PAIRS),
    "caption first": delimited([(text, name) for name, text in PAIRS], "\t"),
    "wide": delimited([("file", "caption_1", "caption_2", "caption_3"), *((n, *t, "") for n, t in CAPTIONS.items())]),
    "wide without header": delimited([(name, *texts) for name, texts in CAPTIONS.items()]),
    "lists in cells": delimited([("image", "captions"), *CAPTIONS.items()]),
}
FORMS = {
    **{name: text.encode() for name, text in TEXT_FORMS.items()},
    "xlsx": workbook(TABLE),
    "parquet": parquet({"image": list(CAPTIONS), "captions": list(CAPTIONS.values())}, compression="none"),
}
