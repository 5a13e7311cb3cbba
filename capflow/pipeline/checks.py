"""The checks on each stage. A check is a name for some of the stage's findings, and passes when there are none."""

from collections.abc import Iterable
from typing import NamedTuple

from capflow.findings import Finding, Severity


class Check(NamedTuple):
    """A `blocking` check that fails with an error stops the build, and its stage keeps no output."""

    name: str
    description: str
    codes: tuple[str, ...] = ()
    severity: Severity | None = None
    blocking: bool = False

    def failures(self, findings: Iterable[Finding]) -> list[Finding]:
        return [
            finding
            for finding in findings
            if (not self.codes or finding.code in self.codes) and self.severity in (None, finding.severity)
        ]


CAPTIONS = (
    Check("captions_valid", "Every record can be read and used.", severity="error", blocking=True),
    Check("captions_tidy", "Nothing is left out, repeated, garbled or of an odd length.", severity="warning"),
)
IMAGES = (
    Check("pictures_decode", "Every picture is there and decodes in full.", severity="error", blocking=True),
    Check("pictures_as_stated", "None is left out, and each has the size that its record states.", severity="warning"),
)
ANNOTATIONS = (Check("annotations_consistent", "Ids are distinct, and refer to listed images and categories."),)
ASSIGNMENT = (
    Check("no_leaks", "No picture or group stands in two splits.", ("leak", "group-separated"), blocking=True),
    Check(
        "splits_as_asked",
        "No image has moved, and no split is empty or overridden.",
        ("split-moved", "empty-split", "supplied-splits-replaced"),
    ),
)
VOCAB = (Check("vocabulary_fits", "A carried or imported vocabulary still suits the captions and the trainers."),)
LABELS = (
    Check("ranges_tile_rows", "The images' label ranges cover every row once.", ("label-ranges",), blocking=True),
    Check("rows_decode", "Every row decodes to its caption's tokens, as cut.", ("label-rows",), blocking=True),
    Check("unk_rate", "Few of each split's tokens are UNK.", ("many-unknown",)),
    Check("cut_captions", "Few of each split's captions are cut.", ("many-cut",)),
)
COCO_INDEX = (Check("annotations_match_images", "The annotations describe the dataset's images."),)
SPLITS = (Check("disjoint_and_complete", "Every image is in exactly one split.", blocking=True),)
MAP = (Check("map_valid", "Every line names a picture that decodes, and a class in range."),)
