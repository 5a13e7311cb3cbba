"""The stage `splits`: the positions and ids of each split's images."""

from collections.abc import Iterator

import msgspec
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from capflow.config.values import STANDARD_SPLITS
from capflow.findings import Finding, error
from capflow.pipeline.stage import Check, Context, Plan, Stage, StageOutput
from capflow.records.file_names import SPLITS

CHECKS = (Check("disjoint_and_complete", "Every image is in exactly one split.", blocking=True),)


class SplitsParameters(msgspec.Struct, frozen=True):
    """`names` are the splits that the settings name. A source's records may name more."""

    names: list[str]


class SplitCounts(msgspec.Struct):
    split: str
    images: int
    captions: int


class SplitsResult(msgspec.Struct):
    splits: list[SplitCounts]


def stages(plan: Plan) -> Iterator[Stage[SplitsParameters]]:
    settings = plan.settings
    given = [source.split for source in plan.sources(settings.captions + settings.split_lists) if source.split]
    names = [*STANDARD_SPLITS, *settings.shares.names, *given, settings.restval]
    yield Stage(
        "splits",
        "The positions and ids of the images in each split.",
        SplitsParameters(list(dict.fromkeys(settings.restval if name == "restval" else name for name in names))),
        run,
        needs=("coco_index",),
        checks=CHECKS,
        publishes=(SPLITS,),
    )


def run(parameters: SplitsParameters, context: Context) -> StageOutput[SplitsResult]:
    images = context.records().images(["id", "partition", "caption_count"])
    folder, caption_counts = context.out / SPLITS, np.asarray(images["caption_count"])
    folder.mkdir()
    sizes = []
    for name in dict.fromkeys([*parameters.names, *sorted(images["partition"].unique().to_pylist())]):
        positions = np.flatnonzero(np.asarray(pc.equal(images["partition"], name))).astype("<i8")
        np.save(folder / f"{name}.npy", positions)
        ids = images["id"].take(positions).to_pylist()
        (folder / f"{name}.ids").write_bytes("".join([f"{image_id}\n" for image_id in ids]).encode())
        sizes.append(SplitCounts(name, len(positions), int(caption_counts[positions].sum())))
    return StageOutput(SplitsResult(sizes), cover_faults([np.load(path) for path in folder.glob("*.npy")], images))


def cover_faults(splits: list[np.ndarray], images: pa.Table) -> list[Finding]:
    """Whether the splits, as written, hold every image exactly once."""
    uses = np.bincount(np.concatenate(splits), minlength=len(images))
    faults = [
        f"{int(wrong.sum()):,} images {what}"
        for wrong, what in [(uses == 0, "are in no split"), (uses > 1, "are in several splits")]
        if wrong.any()
    ]
    if repeated := len(images) - len(images["id"].unique()):
        faults.append(f"{repeated:,} images have the id of another")
    return [error("splits-overlap", fault, "this is a fault in capflow, please report it") for fault in faults]
