"""The stage `assignment`: each image's split."""

from collections.abc import Iterator
from typing import Literal

import msgspec
import numpy as np
import pyarrow as pa

from capflow.config.settings import Settings
from capflow.pipeline.stage import Check, Context, Plan, Published, Stage, StageOutput
from capflow.records.caption_table import read_table, write_table
from capflow.records.left_out import left_out_images, write_left_out
from capflow.splits.assignment import assign_splits
from capflow.versions.verifier import carried_file

CHECKS = (
    Check("no_leaks", "No picture or group stands in two splits.", ("leak", "group-separated"), blocking=True),
    Check(
        "splits_as_asked",
        "No image has moved, and no split is empty or overridden.",
        ("split-moved", "empty-split", "supplied-splits-replaced"),
    ),
)
HISTORY = "assignments.arrow"


class AssignmentParameters(msgspec.Struct, frozen=True):
    split: str | None
    split_lists: list[str]
    split_method: Literal["shuffled", "linear"]
    seed: int
    group_by: str | None
    stratify_by: str | None
    restval: str
    leaks: Literal["warn", "block", "drop"]


class SplitSize(msgspec.Struct):
    partition: str
    split: str
    images: int


class AssignmentResult(msgspec.Struct):
    row_count: int
    images_left_out: int
    captions_left_out: int
    supplied_splits_replaced: bool
    splits: list[SplitSize]


class AssignmentWork(msgspec.Struct):
    supplied: int
    carried_over: int
    newly_placed: int


def stages(plan: Plan) -> Iterator[Stage[AssignmentParameters]]:
    yield Stage(
        "assignment",
        "Each image's split: as supplied, else as in the last version, else placed to approach the shares.",
        plan.parameters(AssignmentParameters),
        run,
        needs=("selection", "images") if "selection" in plan.earlier else ("captions",),
        checks=CHECKS,
        publishes=(HISTORY,),
        carries=True,
        finds_faults=True,
    )


def run(parameters: AssignmentParameters, context: Context) -> StageOutput[AssignmentResult]:
    whole, rules = context.records(), Settings(**msgspec.structs.asdict(parameters))
    images = whole.images()
    history, replace = _carried_splits(images, rules, context.previous)
    assigned = assign_splits(images, rules, history=history, replace_supplied=replace)
    splits = pa.table({"split": assigned.splits, "partition": assigned.partitions})
    records = context.take(whole.with_image_columns(splits, context.scratch), np.flatnonzero(assigned.keep))
    records.save(context.out)
    write_table(context.out / HISTORY, assigned.history)
    if len(leaking := np.flatnonzero(~assigned.keep)):
        write_left_out(context.out, "assignment", [left_out_images(whole.read(leaking), ["leak"] * len(leaking))])

    sizes = splits.filter(assigned.keep).group_by(["partition", "split"]).aggregate([([], "count_all")])
    notes = []
    if history is not None:
        notes.append("splits: " + ", ".join(f"{count:,} {how}" for how, count in assigned.origins.items() if count))
    elif context.latest:
        cause = "the split settings changed" if context.previous else "--fresh was given"
        notes.append(f"splits: assigned anew, as {cause}")
    result = AssignmentResult(
        records.image_count,
        whole.image_count - records.image_count,
        whole.caption_count - records.caption_count,
        replace,
        [SplitSize(*row) for row in sorted(tuple(row.values()) for row in sizes.to_pylist())],
    )
    dropped = [finding for finding in assigned.findings if finding.code == "leak-dropped"]
    return StageOutput(result, assigned.findings, AssignmentWork(*assigned.origins.values()), notes, dropped)


def _carried_splits(images: pa.Table, rules: Settings, previous: Published | None) -> tuple[pa.Table | None, bool]:
    """The assignments to carry over, if any, and whether the split setting replaces supplied splits."""
    replace = rules.split is not None and images["split"].null_count == 0
    if not previous or previous.manifest.pins.splits != rules.split_pins():
        return None, replace
    version, manifest = previous
    if rules.split and manifest.settings.get("split"):
        # Decided when the setting was made: splits that a source begins to supply later are news, and win.
        replace = manifest.pins.supplied_splits_replaced
    if replace != manifest.pins.supplied_splits_replaced:
        return None, replace
    return read_table(carried_file(version, HISTORY)), replace
