"""Captions without pictures: COCO JSON and Karpathy JSON."""

from collections.abc import Iterator
from itertools import islice, pairwise
from pathlib import Path

import numpy as np
import pyarrow as pa

from capflow.exports.exported_version import ExportedVersion, Run
from capflow.exports.json_text import JsonObject, ascii_json, json_objects, write_list


def write_coco(version: ExportedVersion, folder: Path) -> None:
    info = {"description": version.manifest.name, "version": str(version.manifest.version)}
    for split, positions in version.splits.items():
        with (folder / f"captions_{split}.json").open("w", encoding="ascii") as file:
            file.write(f'{{"info": {ascii_json(info)}, "licenses": [], "type": "captions", "images": ')
            write_list(file, map(_coco_images, version.runs(positions)))
            file.write(', "annotations": ')
            write_list(file, (_coco_annotations(version, run) for run in version.runs(positions)))
            file.write("}")


def write_karpathy(version: ExportedVersion, folder: Path) -> None:
    runs = version.runs(range(version.records.image_count))
    with (folder / "dataset.json").open("w", encoding="ascii") as file:
        file.write(f'{{"dataset": {ascii_json(version.manifest.name)}, "images": ')
        write_list(file, (list(_karpathy_images(version, run)) for run in runs))
        file.write("}")


def _coco_images(run: Run) -> list[JsonObject]:
    names = ["file_name" if name == "file_path" else name for name in run.images.column_names]
    return json_objects(run.images.rename_columns(names))


def _coco_annotations(version: ExportedVersion, run: Run) -> list[JsonObject]:
    # pycocotools keeps one annotation for each id, so repeated ids would lose captions.
    ids = run.rows + 1 if version.repeats_caption_ids else run.captions["id"]
    columns = {"id": ids, "image_id": run.images["id"].take(run.owners), "caption": run.captions["text"]}
    return json_objects(pa.table(columns | run.caption_field_columns))


def _karpathy_images(version: ExportedVersion, run: Run) -> Iterator[JsonObject]:
    """`imgid` and `sentid` are positions, as in the published files; the image's id is `cocoid`."""
    tokens = version.records.read(run.positions).tokens
    words = np.array(tokens.words, object)[tokens.ids].tolist()
    columns = {"raw": run.captions["text"], "imgid": run.positions[run.owners], "sentid": run.rows}
    rows = zip(
        pairwise(tokens.offsets.tolist()), json_objects(pa.table(columns | run.caption_field_columns)), strict=True
    )
    captions = ({"tokens": words[start:end], **row} for (start, end), row in rows)
    for image, count in zip(json_objects(run.images), run.caption_counts.tolist(), strict=True):
        sentences = list(islice(captions, count))
        if "file_path" in image:
            path = image.pop("file_path")
            folder, slash, name = path.rpartition("/")
            # A web address may end in a slash, or have two in a row, which joining the parts would not restore.
            if not name or folder.endswith("/"):
                folder, slash, name = "", "", path
            image |= {"filepath": folder or slash, "filename": name}
        image |= {"cocoid": image.pop("id"), "imgid": sentences[0]["imgid"]}
        yield image | {"sentids": [each["sentid"] for each in sentences], "sentences": sentences}
