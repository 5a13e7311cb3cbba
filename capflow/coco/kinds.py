"""Tells what a COCO file annotates."""

from itertools import islice

from capflow.coco.index import Index

_SAMPLED = 1000
_BY_FIELD = {
    "segments_info": "panoptic",
    "caption": "captions",
    "keypoints": "keypoints",
    "segmentation": "instances",
    "bbox": "instances",
}
_NAMED = ("panoptic", "captions", "keypoints", "stuff", "instances", "labels")
_OFFICIAL_STUFF_IDS = list(range(92, 184))


def kind_of(index: Index, file_name: str) -> str:
    """By the annotations' fields. The name settles what they cannot: stuff, and a file without annotations."""
    named = next((kind for kind in _NAMED if kind in file_name.lower()), None)
    if not len(index.annotations):
        return named or "image_info"
    fields = {field for record in islice(index.annotations, _SAMPLED) for field, value in record.items() if value}
    # Regions that each carry a caption are still regions.
    if fields & {"segmentation", "bbox"} and named != "captions":
        fields.discard("caption")
    kind = next((kind for field, kind in _BY_FIELD.items() if field in fields), "labels")
    is_stuff = named == "stuff" or index.categories.by_id.keys.tolist() == _OFFICIAL_STUFF_IDS
    return "stuff" if kind == "instances" and is_stuff else kind
