"""The files that each page of the manual takes its reader to have, made from the generated sample."""

import json
import shutil

import pandas as pd
from PIL import Image

from capflow.cli.main import app
from capflow_tests.building import build
from capflow_tests.scenes import copy_of_sample, write_json


def provide(page, folder):
    sample = copy_of_sample(folder / "data")
    coco = json.loads((sample / "captions.json").read_bytes())
    instances = json.loads((sample / "instances.json").read_bytes())
    names = {image["id"]: image["file_name"] for image in coco["images"]}
    rows = pd.DataFrame(
        [(names[ann["image_id"]], ann["caption"]) for ann in coco["annotations"]], columns=["name", "text"]
    )
    captions = rows.groupby("name")["text"].agg(list)
    shutil.copy(sample / "captions.json", folder)
    for name in ("images", "photos", "train2017", "val2017"):
        (folder / name).symlink_to(sample / "images")

    if page in ("loading.md", "exports.md", "report.md"):
        build(sample)
    elif page == "own-data.md":
        sheet = {
            "File name": rows["name"],
            "Caption": rows["text"],
            "Photographer": [f"studio {n // 25}" for n in rows.index],
        }
        pd.DataFrame(sheet).to_excel(folder / "captions.xlsx", index=False)
    elif page == "commands.md":
        for split, ids in [("train", range(1, 301)), ("val", range(301, 321))]:
            write_json(folder / f"captions_{split}2017.json", _part(coco, ids))
            write_json(folder / f"instances_{split}2017.json", _part(instances, ids))
    elif page == "coco.md":
        instances["images"][0] |= {"id": 397133, "file_name": "000000397133.jpg"}
        for annotation in _part(instances, [1])["annotations"]:
            annotation["image_id"] = 397133
        write_json(folder / "instances_val2017.json", instances)
        Image.open(sample / "images" / names[1]).save(sample / "images/000000397133.jpg")
    elif page == "maps.md":
        shutil.copy(sample / "map.txt", folder / "train_map.txt")
        (sample / "images/images").symlink_to(".")
    elif page in ("moving.md", "prepro.md"):
        write_json(
            folder / "coco_raw.json", [{"file_path": name, "captions": texts} for name, texts in captions.items()]
        )
        images = [
            {
                "filename": name,
                "imgid": n,
                "split": "train" if n % 9 else "val",
                "sentences": [{"raw": t} for t in texts],
            }
            for n, (name, texts) in enumerate(captions.items())
        ]
        karpathy = write_json(folder / "dataset_coco.json", {"images": images})
        shutil.copy(karpathy, folder / "data")
        outputs = ["--output_json", folder / "cocotalk.json", "--output_h5", folder / "cocotalk"]
        app(list(map(str, ["prepro-labels", "--input_json", karpathy, *outputs])), standalone_mode=False)


def _part(document, ids):
    images = [image for image in document["images"] if image["id"] in ids]
    return document | {
        "images": images,
        "annotations": [ann for ann in document["annotations"] if ann["image_id"] in ids],
    }
