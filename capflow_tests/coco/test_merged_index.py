import pickle
from functools import partial

import pyarrow as pa
import pytest

from capflow.coco.caption_index import caption_index
from capflow.coco.merged_index import merge_annotations, merged_kinds, open_merged
from capflow.config.values import Source
from capflow.errors import DataError
from capflow_tests.sources.reading import read_captions


def export(paths, names, **extra):
    """As annotation tools write: everything numbered from 0, here with one box for each image and category."""
    pairs = [(image, category) for image in range(len(paths)) for category in range(len(names))]
    return {
        "images": [{"id": number, "file_name": path} for number, path in enumerate(paths)],
        "categories": [{"id": number, "name": name} for number, name in enumerate(names)],
        "annotations": [
            {"id": number, "image_id": image, "category_id": category, "bbox": [0, 0, 1, 1], **extra}
            | {"truth": [paths[image], names[category]]}
            for number, (image, category) in enumerate(pairs)
        ],
    }


@pytest.fixture
def merge(write, tmp_path):
    def merge(*contents, **options):
        splits = ("train", "val", "test")
        sources = [
            Source(write(content, f"{split}.json"), split) for content, split in zip(contents, splits, strict=False)
        ]
        flattened = merge_annotations(sources, tmp_path / "out", **options)
        return open_merged(tmp_path / "out", "instances"), {finding.code for finding in flattened.findings}

    return merge


def assert_nothing_is_mixed_up(coco):
    assert coco.findings == []
    for ann in coco.dataset["annotations"]:
        assert [coco.imgs[ann["image_id"]]["file_name"], coco.cats[ann["category_id"]]["name"]] == ann["truth"]


def test_official_files_merge_by_kind_unchanged(real_data, tmp_path):
    files = sorted((real_data / "coco/tiny_coco/annotations").glob("*.json"))
    flattened = merge_annotations([Source(path) for path in files], tmp_path / "out")
    assert flattened.findings == []
    assert flattened.kinds["instances"] == {"images": 100, "annotations": 852, "categories": 80}
    assert merged_kinds(tmp_path / "out") == ["captions", "instances", "keypoints"]
    assert len(list((tmp_path / "out").iterdir())) == 3
    keypoints = open_merged(tmp_path / "out", "keypoints")
    assert (len(keypoints.anns), len(keypoints.dataset["licenses"])) == (226, 8)


def test_every_kind_is_told_apart(real_data, tmp_path):
    files = sorted((real_data / "coco/datumaro/annotations").glob("*.json"))
    kinds = merge_annotations([Source(path) for path in files], tmp_path / "out").kinds
    assert list(kinds) == ["captions", "image_info", "instances", "keypoints", "labels", "panoptic", "stuff"]
    assert {counts["images"] for counts in kinds.values()} == {2}


def test_exports_numbered_from_zero(merge):
    coco, codes = merge(
        export(["a", "b"], ["cat", "dog"]), export(["c"], ["dog", "owl", "cat"]), export(["b"], ["ant"])
    )
    assert codes == {"image-ids-replaced", "category-ids-replaced", "annotation-ids-replaced"}
    assert (len(coco.imgs), len(coco.cats), len(coco.anns)) == (3, 4, 8)
    assert [ann.get("source_id") for ann in coco.dataset["annotations"]] == [None] * 4 + [0, 1, 2, 0]
    assert_nothing_is_mixed_up(coco)


@pytest.mark.parametrize("keyed_by_split", [False, True])
def test_image_ids_are_those_of_the_caption_reader(merge, tmp_path, keyed_by_split):
    train, val = (export(paths, ["cat"], caption="A cat.") for paths in (["a", "b", "c"], [".\\d", "e"]))
    coco, _ = merge(train, val, keyed_by_split=keyed_by_split)
    roots = [Source(tmp_path / name, name) for name in ("train", "val")] if keyed_by_split else []
    table = read_captions([Source(tmp_path / f"{name}.json", name) for name in ("train", "val")], roots=roots).table
    assert coco.getImgIds() == table.images["id"].to_pylist()
    assert [image.get("source_id") for image in coco.dataset["images"]] == [0, 1, None, 0, 1]


def test_one_name_in_two_folders_is_two_images(merge):
    coco, _ = merge(export(["a"], ["cat"]), export(["a"], ["cat"]), keyed_by_split=True)
    assert [len(coco.imgToAnns[image]) for image in coco.imgs] == [1, 1]


def test_one_name_in_two_files_of_unknown_split_is_refused(write, tmp_path):
    train, val = (Source(write(export(["a"], [name]), f"{name}.json")) for name in ("cat", "dog"))
    with pytest.raises(DataError, match=r"ambiguous-image: lists a, .* train=FILE"):
        merge_annotations([train, val], tmp_path / "out", keyed_by_split=True)
    other = Source(write(export(["b"], ["dog"])))
    assert merge_annotations([train, other], tmp_path / "out", keyed_by_split=True).kinds["instances"]["images"] == 2


def test_one_name_with_other_keypoints_is_another_category(merge):
    train, val = export(["a"], ["person"]), export(["half a pair \ud800"], ["person"])
    val["categories"][0]["keypoints"] = ["nose"]
    coco, _ = merge(train, val)
    assert [coco.cats[ann["category_id"]].get("keypoints") for ann in coco.anns.values()] == [None, ["nose"]]


def test_a_file_given_twice_is_read_once(merge):
    coco, codes = merge(export(["a"], ["cat"]), export(["a"], ["cat"]))
    assert (len(coco.anns), codes) == (1, {"repeated-file"})


def test_a_stray_annotation_joins_no_image_of_another_file(merge):
    train, val = export(["a", "b"], ["cat", "dog"]), export(["a"], ["cat"])
    val["annotations"][0] |= {"image_id": 1, "category_id": 1}
    coco, codes = merge(train, val)
    assert {"unlisted-image", "unlisted-category"} <= codes
    assert len(coco.getAnnIds(imgIds=1)) == len(coco.getAnnIds(catIds=1)) == 2


def test_panoptic_segments_follow_their_categories(write, tmp_path):
    sources = []
    for name in ("sky", "sea"):
        annotation = {"image_id": 0, "segments_info": [{"id": 5, "category_id": 0}]}
        sources.append(Source(write(export([name], [name]) | {"annotations": [annotation]}, f"{name}.json")))
    merge_annotations(sources, tmp_path / "out")
    coco = open_merged(tmp_path / "out", "panoptic")
    segments = [coco.imgToAnns[image][0]["segments_info"][0] for image in coco.imgs]
    assert [coco.cats[segment["category_id"]]["name"] for segment in segments] == ["sky", "sea"]


@pytest.mark.parametrize("count", [1, 2])
def test_output_depends_on_content_alone_and_needs_no_json(write, tmp_path, count):
    for place in ("here", "there"):
        sources = [Source(write(export([f"{n}.png"], ["cat"]), f"{place}/{n}.json")) for n in range(count)]
        merge_annotations(sources, tmp_path / place / "out")
        for source in sources:
            source.path.unlink()
    assert len({path.read_bytes() for path in tmp_path.glob("*/out/*")}) == 1
    pickled = pickle.dumps(open_merged(tmp_path / "here/out", "instances"))
    assert len(pickled) < 1000
    assert_nothing_is_mixed_up(pickle.loads(pickled))


def test_all_unreadable_files_are_named_at_once(merge):
    with pytest.raises(DataError) as raised:
        merge("{", [], {"images": [{"filename": "a.png"}]})
    assert [finding.code for finding in raised.value.findings] == ["bad-json", "not-coco", "not-coco"]


def test_a_newer_format(merge, tmp_path):
    merge(export(["a"], ["cat"]))
    path = tmp_path / "out/instances.cocoindex"
    data = path.read_bytes()
    path.write_bytes(data[:12] + b"\x09" + data[13:])
    with pytest.raises(DataError, match="format 9"):
        open_merged(tmp_path / "out", "instances")


def test_caption_index():
    images = pa.table({"id": ["x", "y"], "file_name": ["a.png", None], "field:who": [None, "me"]})
    captions = pa.table({"id": [4, 5], "image_id": ["y", "y"], "caption": ["A café.", '"}'], "label_row": [0, 1]})
    coco = pickle.loads(pickle.dumps(caption_index(partial(tuple, (images, captions)))))
    assert coco.dataset["images"] == [{"id": "x", "file_name": "a.png"}, {"id": "y", "field:who": "me"}]
    assert coco.loadAnns(coco.getAnnIds("y")) == captions.to_pylist()
