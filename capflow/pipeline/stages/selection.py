"""The stage `selection`: which records enter a version."""

from collections.abc import Iterator

import msgspec
import numpy as np
import pyarrow as pa

from capflow.images.duplicates import duplicate_groups
from capflow.images.store import PictureStore
from capflow.pipeline.stage import Context, Plan, Stage, StageOutput
from capflow.records.file_names import PICTURES
from capflow.records.left_out import left_out_images, write_left_out


class SelectionParameters(msgspec.Struct, frozen=True):
    pass


class SelectionResult(msgspec.Struct):
    row_count: int
    images_left_out: int
    captions_left_out: int


def stages(plan: Plan) -> Iterator[Stage[SelectionParameters]]:
    if "images" in plan.earlier:
        yield Stage(
            "selection",
            "The records that enter a version, and the reason for each that does not.",
            plan.parameters(SelectionParameters),
            run,
            needs=("captions", "images"),
            finds_faults=True,
        )


def run(parameters: SelectionParameters, context: Context) -> StageOutput[SelectionResult]:
    whole, index = context.records(), PictureStore(context.outputs["images"] / PICTURES).index
    # Sizes become those of the picture as shown, which is how it is stored.
    found = {name: index[name] for name in ("width", "height", "sha256")}
    found |= {"picture": np.arange(len(index)), "duplicate_group": duplicate_groups(index)}
    ok = np.asarray(index["ok"])
    records = context.take(whole.with_image_columns(pa.table(found), context.scratch), np.flatnonzero(ok))
    records.save(context.out)
    faulty = (shard.read().select(~ok[at]) for shard, at in whole.image_ranges() if not ok[at].all())
    write_left_out(context.out, "selection", (left_out_images(t, ["bad-picture"] * len(t.images)) for t in faulty))
    left_out = whole.image_count - records.image_count, whole.caption_count - records.caption_count
    return StageOutput(SelectionResult(records.image_count, *left_out))
