"""What other libraries do with pycocotools, done with both classes. The results must be equal."""

import copy
import io
import json
import pickle
import random
from collections import defaultdict

import numpy as np
import pytest
from pycocotools import mask as coco_mask
from pycocotools.coco import COCO as Reference  # noqa: N811
from pycocotools.cocoeval import COCOeval

from capflow.coco.api import COCO

pytestmark = [
    pytest.mark.filterwarnings("error::UserWarning"),
    pytest.mark.filterwarnings("ignore:__array__ implementation:DeprecationWarning"),
]


@pytest.fixture
def content():
    """Categories are out of order, and category 4 and image 6 have no annotations."""
    rng, annotations = random.Random(0), []
    for number in range(1, 19):
        x, y, w, h = (rng.randrange(8, 60) for _ in range(4))
        annotations.append(
            {
                "id": number,
                "image_id": rng.choice([5, 2, 9]),
                "category_id": rng.choice([7, 1, 3]),
                "bbox": [x, y, w, h],
                "area": w * h,
                "iscrowd": int(number == 4),
                "segmentation": [[x, y, x + w, y, x + w, y + h, x, y + h]],
                "keypoints": [x, y, 2],
            }
        )
    return {
        "info": {},
        "images": [{"id": key, "file_name": f"{key}.jpg", "width": 128, "height": 120} for key in (5, 2, 9, 6)],
        "annotations": annotations,
        "categories": [{"id": key, "name": f"class {key}"} for key in (7, 1, 4, 3)],
    }


@pytest.fixture
def agree(content, write):
    def agree(caller):
        path = str(write(content))
        expected = caller(Reference, path)
        assert caller(COCO, path) == expected
        return expected

    return agree


def detections(coco):
    return [
        {"image_id": ann["image_id"], "category_id": ann["category_id"], "score": 1 / ann["id"]}
        | {"bbox": [side + ann["id"] % 5 for side in ann["bbox"]]}
        for ann in coco.loadAnns(coco.getAnnIds())
    ]


def scores(truth, predictions, kind="bbox", **parameters):
    evaluation = COCOeval(truth, predictions, kind)
    vars(evaluation.params).update(parameters)
    evaluation.evaluate()
    evaluation.accumulate()
    evaluation.summarize()
    assert 0 < evaluation.stats[0] < 1
    return evaluation.stats.tolist()


def answers(coco):
    filters = [{}, {"catIds": 3}, {"areaRng": [0, 900]}, {"iscrowd": 1}, {"imgIds": [9, 5], "catIds": [3, 4]}]
    return copy.deepcopy(
        [
            [coco.loadAnns(coco.getAnnIds(**chosen)) for chosen in filters],
            [coco.loadImgs(coco.getImgIds()), coco.loadCats(coco.getCatIds()), coco.getImgIds(catIds=[3])],
            [coco.imgToAnns[5], coco.annToRLE(coco.imgToAnns[5][0]), coco.dataset],
        ]
    )


def with_aliases(base):
    """A subclass like mmdetection's, which gives the look-ups second names."""

    class Aliased(base):
        def __init__(self, annotation_file=None):
            super().__init__(annotation_file=annotation_file)
            self.by_image, self.by_category = self.imgToAnns, self.catToImgs

    return Aliased


def test_mmdetection_loads_a_dataset(agree):
    def load(base, path):
        coco = with_aliases(base)(path)
        labels = coco.getCatIds(("class 1", "class 4", "class 7"), [], [])
        by_category, samples = copy.deepcopy(coco.by_category), []
        for key in coco.getImgIds([], []):
            (image,) = coco.loadImgs([key])
            image["img_id"] = key
            samples.append((image, coco.loadAnns(coco.getAnnIds([key], [], [], None))))
        return labels, samples, [by_category[label] for label in labels]

    assert agree(load)[2][2] == []


def test_mmdetection_sorts_the_categories_and_evaluates(agree):
    def evaluate(base, path):
        coco = with_aliases(base)(path)
        coco.cats = dict(sorted(coco.cats.items()))
        coco.dataset["categories"] = sorted(coco.dataset["categories"], key=lambda category: category["id"])
        labels = coco.getCatIds([f"class {key}" for key in (7, 3, 1)])
        stats = scores(coco, coco.loadRes(detections(coco)), catIds=labels, imgIds=coco.getImgIds())
        return labels, coco.loadCats(labels[0]), stats, list(copy.copy(coco).cats), copy.copy(coco).getCatIds()

    assert agree(evaluate)[0] == [1, 3, 7]


def test_mmdetection_indexes_panoptic_segments_itself(agree, content):
    segments = defaultdict(list)
    for ann in content["annotations"]:
        segments[ann.pop("image_id")].append(ann | {"id": ann["id"] % 7})
    content["annotations"] = [{"image_id": key, "segments_info": found} for key, found in segments.items()]

    def load(base, path):
        class Panoptic(with_aliases(base)):
            def createIndex(self):  # noqa: N802
                self.anns, self.imgToAnns, self.catToImgs = {}, defaultdict(list), defaultdict(list)
                for picture in self.dataset["annotations"]:
                    for segment in picture["segments_info"]:
                        segment["image_id"] = picture["image_id"]
                        self.anns.setdefault(segment["id"], []).append(segment)
                        self.imgToAnns[picture["image_id"]].append(segment)
                        self.catToImgs[segment["category_id"]].append(picture["image_id"])
                for image in self.dataset["images"]:
                    image["segm_file"] = f"{image['id']}.png"
                self.imgs, self.cats = ({r["id"]: r for r in self.dataset[name]} for name in ("images", "categories"))

        coco = Panoptic(path)
        found = [[coco.anns[key] for key in coco.getAnnIds([image])] for image in coco.getImgIds()]
        return coco.loadImgs(5), found, coco.by_image, coco.getImgIds(catIds=3), coco.loadCats(ids=3), coco.dataset

    assert agree(load)[0][0]["segm_file"] == "5.png"


def test_mmdetection_analyses_errors_on_deep_copies(agree):
    def analyse(base, path):
        coco = base(path)
        truth, predictions = copy.deepcopy(coco), copy.deepcopy(coco.loadRes(detections(coco)))
        predictions.dataset["annotations"] = [a for a in predictions.dataset["annotations"] if a["category_id"] == 3]
        predictions.createIndex()
        for ann in truth.dataset["annotations"]:
            if ann["category_id"] != 3:
                ann.update(category_id=3, iscrowd=1)
        return scores(truth, predictions), answers(coco)

    agree(analyse)


def test_a_subclass_that_never_calls_init(agree):
    def load(base, path):
        class FromText(base):
            def __init__(self, file):
                self.dataset = json.load(file)
                self.createIndex()

        return answers(FromText(io.StringIO(json.dumps(base(path).dataset))))

    agree(load)


def test_torchvision_reads_samples_in_a_worker(agree):
    def read(base, path):
        coco = pickle.loads(pickle.dumps(base(path)))
        keys = sorted(coco.imgs.keys())
        return [(coco.loadImgs(key)[0]["file_name"], coco.loadAnns(coco.getAnnIds(key, iscrowd=None))) for key in keys]

    agree(read)


@pytest.mark.parametrize("from_file", [True, False])
def test_torchvision_evaluates_batch_by_batch(agree, content, from_file):
    def evaluate(base, path):
        coco = base(path if from_file else None)
        if not from_file:
            coco.dataset = copy.deepcopy(content)
            coco.createIndex()
        evaluation, matches = COCOeval(copy.deepcopy(coco), iouType="bbox"), []
        for batch in ([5, 2], [6], [9]):
            found = [result for result in detections(coco) if result["image_id"] in batch]
            evaluation.cocoDt = base.loadRes(evaluation.cocoGt, found) if found else base()
            evaluation.params.imgIds = list(np.unique(batch))
            evaluation.evaluate()
            matches += [image["dtMatches"].tolist() for image in evaluation.evalImgs if image]
        return matches

    assert agree(evaluate)


def test_detectron2_loads_and_evaluates_masks(agree):
    def run(base, path):
        coco = base(path)
        keys = sorted(coco.imgs.keys())
        samples = list(zip(coco.loadImgs(keys), [coco.imgToAnns[key] for key in keys], strict=True))
        for _, anns in samples:
            for ann in anns:
                ann["keypoints"][0] += 0.5
        loaded = copy.deepcopy([samples, coco.loadCats(sorted(coco.getCatIds())), coco.loadAnns(1)])
        results = detections(coco)
        for result in results:
            result["segmentation"] = coco_mask.frPyObjects(np.array([result.pop("bbox")], float), 120, 128)[0]
        return loaded, "annotations" in coco.dataset, scores(coco, coco.loadRes(results), "segm")

    agree(run)


def test_torchmetrics_edits_areas_after_indexing(agree, content):
    def evaluate(base, path):
        truth, predictions = base(), base()
        truth.dataset = copy.deepcopy(content)
        found = [result | {"id": key, "area": 0} for key, result in enumerate(detections(base(path)), 1)]
        predictions.dataset = {"images": content["images"], "annotations": found}
        truth.createIndex()
        predictions.createIndex()
        stats = []
        for area in (10, 5000):
            for ann in found:
                ann["area"] = area
            stats.append(scores(truth, predictions))
        return stats

    small, large = agree(evaluate)
    assert small != large


@pytest.mark.slow
def test_torchmetrics_itself(content, monkeypatch):
    torch = pytest.importorskip("torch")
    helpers = pytest.importorskip("torchmetrics.detection.helpers")
    mean_ap = pytest.importorskip("torchmetrics.detection.mean_ap")
    # It asks for torchvision only to convert boxes, and these are in COCO's form already.
    monkeypatch.setattr(mean_ap, "_TORCHVISION_AVAILABLE", True)
    boxes = torch.tensor([ann["bbox"] for ann in content["annotations"]])
    labels = torch.tensor([ann["category_id"] for ann in content["annotations"]])

    def rles(boxes):
        halves = (boxes * torch.tensor([1, 1, 0.5, 1])).double().numpy()
        return tuple((tuple(rle["size"]), rle["counts"]) for rle in coco_mask.frPyObjects(halves, 128, 128))

    def compute(base):
        monkeypatch.setattr(helpers, "_load_coco_backend_tools", lambda backend: (base, COCOeval, coco_mask))
        metric = mean_ap.MeanAveragePrecision(iou_type=("bbox", "segm"), class_metrics=True)
        moved = boxes + torch.arange(len(boxes))[:, None] % 5
        metric.groundtruth_box, metric.groundtruth_mask, metric.groundtruth_labels = [boxes], [rles(boxes)], [labels]
        metric.groundtruth_crowds, metric.groundtruth_area = [labels * 0], [labels * 0]
        metric.detection_box, metric.detection_mask, metric.detection_labels = [moved], [rles(moved)], [labels]
        metric.detection_scores, metric._update_count = [torch.linspace(0.1, 1, len(boxes))], 1
        return {name: value.tolist() for name, value in metric.compute().items()}

    expected = compute(Reference)
    assert 0 < expected["segm_map"] < expected["bbox_map"] < 1
    assert compute(COCO) == expected


EDITS = {
    "dataset": lambda coco: [ann.update(area=1) for ann in coco.dataset["annotations"]],
    "position": lambda coco: coco.dataset["annotations"][-1].update(iscrowd=1),
    "nested": lambda coco: coco.anns[2]["bbox"].reverse(),
    "by image": lambda coco: [ann.update(category_id=4) for ann in coco.imgToAnns[5]],
    "image": lambda coco: coco.imgs[5].update(width=300),
    "category": lambda coco: coco.loadCats(3)[0].update(name="wolf"),
    "fewer annotations": lambda coco: coco.dataset.update(annotations=coco.dataset["annotations"][:12]),
    "fewer images": lambda coco: setattr(coco, "imgs", {5: coco.imgs[5]}),
}
AFTERWARDS = {
    "nothing": lambda coco: coco,
    "createIndex": lambda coco: coco.createIndex() or coco,
    "deepcopy": copy.deepcopy,
    "pickle": lambda coco: pickle.loads(pickle.dumps(coco)),
}


@pytest.mark.parametrize("before", ["nothing", "deepcopy"])
@pytest.mark.parametrize("after", AFTERWARDS)
@pytest.mark.parametrize("edit", EDITS)
def test_edits_take_effect(agree, before, edit, after):
    def run(base, path):
        coco = AFTERWARDS[before](base(path))
        EDITS[edit](coco)
        return answers(AFTERWARDS[after](coco))

    agree(run)


def test_a_deep_copy_is_plain_and_independent(agree):
    def run(base, path):
        coco = with_aliases(base)(path)
        coco.anns[1]["area"] = 2
        twin = copy.deepcopy(coco)
        twin.loadAnns(1)[0]["area"] = 3
        twin.loadAnns(2)[0]["area"] = 4
        kinds = [type(value) for value in (twin.dataset, twin.dataset["images"], twin.anns, twin.imgToAnns)]
        return answers(coco), answers(twin), kinds, twin.by_image is twin.imgToAnns

    agree(run)


@pytest.mark.parametrize("method", ["loadAnns", "loadImgs"])
def test_create_index_says_that_it_misses_edits_to_copies(content, write, method):
    coco = COCO(write(content))
    getattr(coco, method)(5)[0]["note"] = "edited"
    with pytest.warns(UserWarning, match=f"{method} gave copies"):
        coco.createIndex()


def test_copies_that_are_assigned_are_indexed_without_a_warning(content, write):
    coco = COCO(write(content))
    coco.dataset["annotations"] = coco.loadAnns([3, 1])
    coco.dataset["annotations"][0]["area"] = 5
    coco.createIndex()
    assert (coco.columns.ann_ids.tolist(), coco.columns.areas[0]) == ([3, 1], 5)


def test_create_index_says_that_assigned_copies_miss_an_edit_to_their_original(content, write):
    coco = COCO(write(content))
    coco.dataset["annotations"] = coco.loadAnns([3, 1])
    coco.anns[1]["area"] = 5
    with pytest.warns(UserWarning, match="does not see your edit"):
        coco.createIndex()


def test_missing_and_repeated_ids_in_memory(write):
    coco = copy.deepcopy(COCO(write({"images": [{"id": 1}], "annotations": [{"image_id": 1}, {"image_id": 1}]})))
    assert coco.getAnnIds(1) == [0, 1]
    coco.createIndex()
    assert coco.getAnnIds(1) == [0, 1]
    for ann in coco.dataset["annotations"]:
        ann["id"] = 8
    with pytest.warns(UserWarning, match="repeat an id"):
        coco.createIndex()
