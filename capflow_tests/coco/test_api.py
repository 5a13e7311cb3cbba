"""Where capflow goes beyond pycocotools, or differs from it on purpose."""

import copy
import io
import json
import math
import pickle
import random
import subprocess
import sys
import warnings

import numpy as np
import pytest

from capflow.coco import scanner
from capflow.coco.api import COCO
from capflow.errors import DataError, UsageError


@pytest.fixture
def coco(scene, write):
    return COCO(write(scene))


def test_single_values_are_not_taken_apart(coco):
    assert coco.getCatIds(catNms="hot dog") == [2]
    assert coco.loadAnns(np.int64(11)) == coco.loadAnns(11) == coco.loadAnns(np.array([11.0])) == [coco.anns[11]]


def test_absent_fields_filter_without_error(coco):
    assert coco.getAnnIds(iscrowd=False) == [10, 12]
    assert coco.getAnnIds(areaRng=[0, math.inf]) == [10, 11]
    assert coco.getCatIds(supNms=["animal"]) == [1]


def test_unknown_ids(coco):
    assert coco.getAnnIds(imgIds=["0", 2**70]) == coco.getAnnIds(catIds=[8, 9]) == coco.imgToAnns[3] == []
    assert 3 not in coco.imgToAnns
    assert coco.imgToAnns.get(3) is None
    with pytest.raises(KeyError, match="13"):
        coco.loadAnns([10, 13])


def test_changing_a_list_of_ids_changes_what_is_loaded(coco):
    ids = coco.getAnnIds(imgIds=0)
    ids[0] = 11
    assert [ann["id"] for ann in coco.loadAnns(ids)] == [11, 12]


@pytest.mark.parametrize("shared", [5, "five"])
def test_a_repeated_id_never_gives_another_images_annotation(scene, write, shared):
    for ann in scene["annotations"]:
        ann["id"] = shared
    with pytest.warns(UserWarning, match=r"annotations\[1\] has id .*, as annotations\[0\] does"):
        coco = COCO(write(scene))
    for image in (0, 7):
        expected = [ann for ann in scene["annotations"] if ann["image_id"] == image]
        ids = coco.getAnnIds(imgIds=image)
        assert coco.loadAnns(sorted(ids)) == coco.imgToAnns[image] == expected
        assert json.loads(json.dumps(ids)) == [shared] * len(expected)
    assert coco.anns[shared] == scene["annotations"][-1]


def test_faulty_ids_are_reported_by_position_on_every_open(scene, write):
    scene["images"] += [{"id": 7}, {"file_name": "d.png"}]
    scene["annotations"] += [{"id": 13, "image_id": 99, "category_id": 98}, {"category_id": 1}]
    path = write(scene)
    for _ in range(2):
        with pytest.warns(UserWarning, match="6 faulty ids"):
            coco = COCO(path)
    assert [(finding.code, finding.where) for finding in coco.findings] == [
        ("missing-image-id", "images[4]"),
        ("duplicate-image-id", "images[3]"),
        ("missing-annotation-id", "annotations[4]"),
        ("unlisted-image", "annotations[3]"),
        ("unlisted-image", "annotations[4]"),
        ("unlisted-category", "annotations[3]"),
    ]
    assert coco.loadAnns(coco.getAnnIds()) == scene["annotations"]


def test_views_act_as_lists_and_copy_to_plain_ones(coco, scene):
    annotations = coco.dataset["annotations"]
    assert (annotations[-1], annotations[::2]) == (scene["annotations"][-1], scene["annotations"][::2])
    assert annotations + annotations == scene["annotations"] * 2
    assert json.dumps(copy.deepcopy(coco.dataset)) == json.dumps(scene)
    assert type(copy.deepcopy(coco.imgs)) is dict
    with pytest.raises(IndexError):
        annotations[3]


def test_the_dataset_and_its_categories_can_be_written_as_json(coco, scene):
    written = io.StringIO()
    json.dump(coco.dataset, written)
    assert written.getvalue() == json.dumps(coco.dataset) == json.dumps(coco.dataset.copy()) == json.dumps(scene)
    assert json.dumps(coco.dataset["categories"]) == json.dumps(scene["categories"])
    assert json.loads(json.dumps(coco.cats))["2"] == scene["categories"][1]
    assert not isinstance(coco.dataset["annotations"], list), "it stays lazy"


def test_a_renamed_category_is_indexed(coco):
    coco.dataset["categories"][0]["name"] = "wolf"
    coco.createIndex()
    assert (coco.getCatIds("wolf"), coco.cats[1]["name"]) == ([1], "wolf")


def test_a_pickle_keeps_aliases_and_edits_but_no_records(coco, scene):
    unused = pickle.dumps(coco)
    assert (len(coco.cats), len(coco.dataset), coco.findings) == (2, 4, [])
    assert pickle.dumps(coco) == unused
    coco.by_image = coco.imgToAnns
    coco.dataset["info"] = {"year": 1}
    pickled = pickle.dumps(coco)
    restored = pickle.loads(pickled)
    assert b"segmentation" not in pickled
    assert restored.by_image is restored.imgToAnns
    assert json.dumps(restored.dataset) == json.dumps(scene | {"info": {"year": 1}})


def test_an_edit_may_put_an_array_in_the_place_of_a_list(coco):
    first = coco.getAnnIds()[0]
    coco.anns[first]["bbox"] = np.arange(4)
    coco.dataset["info"] = np.zeros(3)
    for edited in (coco, pickle.loads(pickle.dumps(coco))):
        assert edited.loadAnns(first)[0]["bbox"].tolist() == [0, 1, 2, 3]


def test_a_dataset_made_in_memory(coco, scene):
    made = COCO()
    assert made.getAnnIds() == made.getImgIds() == made.getCatIds() == []
    made.dataset = {**coco.dataset, "annotations": [{"id": np.int32(1), "image_id": 3, "bbox": [1, 1, 1, 1]}]}
    made = copy.deepcopy(made)
    made.createIndex()
    assert pickle.loads(pickle.dumps(made)).imgToAnns[3] == [{"id": 1, "image_id": 3, "bbox": [1, 1, 1, 1]}]
    assert made.dataset["images"] == scene["images"]


def test_columns(coco):
    columns = coco.columns
    assert columns.ann_ids.tolist() == [10, 11, 12]
    assert columns.image_ids[columns.ann_image_positions].tolist() == columns.ann_image_ids.tolist() == [0, 7, 0]
    assert columns.category_ids[columns.ann_category_positions].tolist() == columns.ann_category_ids.tolist()
    assert (columns.image_offsets.tolist(), columns.by_image.tolist()) == ([0, 1, 3, 3], [1, 0, 2])
    np.testing.assert_array_equal(columns.boxes, [[20, 30, 60, 50], [0, 0, 10, 100], [np.nan] * 4])
    np.testing.assert_array_equal(columns.areas, [3000, 1000.5, np.nan])
    assert (columns.iscrowd.tolist(), columns.widths[0], columns.heights[0]) == ([0, 1, 0], 120, 100)
    assert not columns.boxes.flags.writeable


def test_columns_of_text_ids_and_of_no_annotations(write):
    columns = COCO(write({"images": [{"id": "a"}, {"id": 2**70}]})).columns
    assert columns.image_ids.tolist() == ["a", 2**70]
    assert (columns.image_offsets.tolist(), columns.by_image.size, columns.boxes.shape) == ([0, 0, 0], 0, (0, 4))


def test_frames(coco):
    frame = coco.frame()
    assert "segmentation" not in frame
    assert frame["bbox_width"].tolist()[:2] == [60, 10]
    assert frame["track"].isna().tolist() == [True, True, False]
    assert int(frame["track"][2]) == 2**60 + 1
    assert list(coco.frame(fields=[])) == list(frame)[:-1]
    assert coco.frame("images", ["file_name"])["file_name"].tolist() == ["a.png", "b.png", "c.png"]
    assert coco.frame("categories")["id"].dtype == np.int64
    with pytest.raises(UsageError, match="use annotations, images or categories"):
        coco.frame("anns")


@pytest.mark.parametrize(
    ("segmentation", "area"),
    [
        ([], 0),
        ([[1, 1, 5, 5], [0, 0, 10, 0, 10, 10, 0, 10]], 100),
        ({"counts": [5, 20], "size": [100, 120]}, 20),
        ({"counts": [5, 20, 5], "size": [100, 120]}, 20),
        ({"counts": "5d0", "size": [100, 120]}, 20),
    ],
)
def test_untidy_segmentations(coco, segmentation, area):
    coco.annToMask({"segmentation": {"counts": [0, 12000], "size": [100, 120]}})  # leaves ones in freed memory
    mask = coco.annToMask({"image_id": 0, "segmentation": segmentation})
    assert (mask.shape, mask.sum()) == ((100, 120), area)


@pytest.mark.parametrize(
    "segmentation",
    [
        [[0, 0, 1e12, 0, 5, 5]],
        [[0, 0, math.nan, 0, 5, 5]],
        [0, 0, 9, 0, 5, 5],
        "polygon",
        {"counts": [5, 10**6], "size": [10, 10]},
        {"counts": "Pk3Pk3", "size": [2, 2]},
        {"counts": [1], "size": [10**6, 10**6]},
        {"counts": [1]},
    ],
)
def test_impossible_segmentations_are_refused(coco, segmentation):
    with pytest.raises(DataError, match="segmentation of annotation 4"):
        coco.annToMask({"id": 4, "image_id": 0, "segmentation": segmentation})


def test_results_may_be_empty_or_polygons_and_are_not_changed(coco):
    assert coco.loadRes([]).getAnnIds() == []
    results = [{"image_id": 0, "category_id": 1, "score": np.float32(0.5), "segmentation": [[0, 0, 4, 0, 4, 4, 0, 4]]}]
    before = copy.deepcopy(results)
    assert coco.loadRes(results).anns[1] == {**before[0], "id": 1, "area": 16, "bbox": [0, 0, 4, 4], "iscrowd": 0}
    assert results == before
    assert coco.loadRes([{"image_id": np.array(0), "caption": "a"}]).getAnnIds(imgIds=0) == [1]


@pytest.mark.parametrize(
    ("results", "message"),
    [
        ([{"image_id": 0, "bbox": [0, 0, 1, 1]}, {"image_id": 1}], r"results\[1\] is for image 1"),
        ([{"image_id": 0, "bbox": [0, 0, 1]}], r"results\[0\] needs .* valid bbox"),
        ([{"image_id": 0}], "bbox, segmentation, keypoints or caption"),
        ({"annotations": []}, "list of records"),
        ("[{", "not valid JSON"),
    ],
)
def test_bad_results(coco, write, results, message):
    with pytest.raises(DataError, match=message):
        coco.loadRes(write(results, "results.json"))


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_files_as_people_save_them(scene, write, encoding):
    scene["categories"][0]["name"] = "café 犬"
    text = json.dumps(scene, indent="\t", ensure_ascii=False).replace("\n", "\r\n")
    assert COCO(write(text.encode(encoding))).dataset == scene


def test_what_python_writes_beyond_json(scene, write):
    scene["annotations"][0]["area"] = math.nan
    coco = COCO(write(scene))
    assert math.isnan(coco.anns[10]["area"])
    assert coco.getAnnIds(areaRng=[0, 1e9]) == [11]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "is empty"),
        ("[]", "loadRes"),
        ("id,name", "does not hold a JSON object"),
        ('{"videos": []}', "no images, annotations or categories"),
        ('{"images": {}}', '"images" is not a list'),
        ('{"images": [{"id": 1}, 2]}', r"images\[1\] is not a record"),
        ('{"images": [\n{"id": 1},\n {"id": 2,}]}', r"instances.json:3: error bad-json: at column 1[01]"),
        ('{"images": [{"id": 1}', "stops half-way"),
        ('{"images": []} {}', "Extra data"),
        (b'{"images": [{"id": "caf\xe9"}]}', "offset 23 is not utf-8"),
        pytest.param(
            '{"images": [{"x": ' + "[" * 10**5 + "]" * 10**5 + '}, {"x": 1}]}', "nested too deeply", id="deep"
        ),
    ],
)
def test_unreadable_files_are_named_with_the_cause(write, cache_folder, content, message):
    with pytest.raises(DataError, match=message):
        COCO(write(content))
    assert {path.suffix for path in cache_folder.iterdir()} <= {".lock"}


def test_a_missing_file(tmp_path):
    with pytest.raises(DataError, match=r"gone\.json: error unreadable-file"):
        COCO(tmp_path / "gone.json")


def test_a_value_past_the_limit(write, monkeypatch):
    monkeypatch.setattr(scanner, "MAX_VALUE_SIZE", 1 << 20)
    with pytest.raises(DataError, match="over 1 MB"):
        COCO(write({"images": [{"id": 1, "data": "x" * (3 << 20)}]}))


def test_mutated_files_are_read_as_python_reads_them_or_refused(scene, write, monkeypatch):
    monkeypatch.setattr(scanner, "BLOCK_SIZE", 150)
    rng, text, read = random.Random(0), json.dumps(scene), 0
    for _ in range(300):
        at = rng.randrange(len(text))
        mutant = text[:at] + rng.choice(["", *'{}[]",:\\\n\0-.e0 ', "null"]) + text[at + rng.randrange(3) :]
        try:
            with warnings.catch_warnings(action="ignore"):
                coco = COCO(write(mutant))
        except DataError:
            with pytest.raises(json.JSONDecodeError):
                json.loads(mutant)
        else:
            assert coco.dataset == json.loads(mutant)
            read += 1
    assert 20 < read < 280


def test_reading_imports_nothing_heavy(scene, write):
    script = (
        "import sys; from capflow.coco.api import COCO; COCO(sys.argv[1]).loadAnns(10);"
        "print(*{'pandas', 'pyarrow', 'PIL', 'matplotlib', 'torch', 'dagster'} & set(sys.modules), end='')"
    )
    assert subprocess.check_output([sys.executable, "-c", script, write(scene)], text=True) == ""
