"""Assigning images to splits, and listing each split."""

import numpy as np
import pyarrow as pa

from capflow.files import link_or_copy
from capflow.findings import Finding, error
from capflow.images.store import PictureStore
from capflow.pipeline.examining import carried_splits, with_pictures
from capflow.pipeline.job import Job, Outcome
from capflow.records.caption_table import CaptionTable, read_table, write_table
from capflow.splits.assignment import assign_splits


def assignment(job: Job) -> Outcome:
    source = job.output_of("captions")
    whole = table = CaptionTable.load(source)
    if job.settings.images:
        index = PictureStore(job.output_of("images")).index
        table = CaptionTable(with_pictures(table.images, index), table.captions, table.tokens)
        table = table.select(np.asarray(index["ok"]))
    history, replace = carried_splits(table.images, job.settings, job.workspace.previous)
    assigned = assign_splits(table.images, job.settings, history=history, replace_supplied=replace)
    images = table.images.drop_columns([name for name in ["sha256"] if name in table.images.column_names])
    images = images.set_column(images.column_names.index("split"), "split", assigned.splits)
    table = CaptionTable(images.append_column("partition", assigned.partitions), table.captions, table.tokens)
    table = table.select(assigned.keep)

    write_table(job.out / "assignments.arrow", assigned.history)
    digests = {}
    if len(table.images) == len(whole.images):
        write_table(job.out / "images.arrow", table.images)
        for name in ("captions.arrow", "words.arrow"):
            link_or_copy(source / name, job.out / name)
            digests[name] = job.workspace.built("captions").files[name].sha256
    else:
        table.save(job.out)

    sizes = table.images.group_by(["partition", "split"]).aggregate([([], "count_all")])
    sizes = sizes.sort_by([("partition", "ascending"), ("split", "ascending")])
    notes = []
    if history is not None:
        notes.append("splits: " + ", ".join(f"{count:,} {how}" for how, count in assigned.origins.items() if count))
    elif job.workspace.latest:
        cause = "the split settings changed" if job.workspace.previous else "--fresh was given"
        notes.append(f"splits: assigned anew, as {cause}")
    return Outcome(
        {
            "dagster/row_count": len(table.images),
            **assigned.origins,
            "images left out": len(whole.images) - len(table.images),
            "captions left out": len(whole.captions) - len(table.captions),
            "supplied splits replaced": replace,
            "splits": sizes.rename_columns({"count_all": "images"}).to_pylist(),
        },
        assigned.findings,
        dropped=[finding for finding in assigned.findings if finding.code == "leak-dropped"],
        notes=notes,
        digests=digests,
    )


def splits(job: Job) -> Outcome:
    images = read_table(job.output_of("coco_index") / "images.arrow")
    partitions = images["partition"].combine_chunks().dictionary_encode()
    codes, used = np.asarray(partitions.indices), partitions.dictionary.to_pylist()
    caption_counts = np.asarray(images["caption_count"])
    sizes = []
    for name in dict.fromkeys([*job.stage.settings["names"], *sorted(used)]):
        positions = np.flatnonzero(codes == (used.index(name) if name in used else -1)).astype("<i8")
        np.save(job.out / f"{name}.npy", positions)
        ids = images["id"].take(positions).to_pylist()
        (job.out / f"{name}.ids").write_bytes("".join([f"{image_id}\n" for image_id in ids]).encode())
        sizes.append({"split": name, "images": len(positions), "captions": int(caption_counts[positions].sum())})
    return Outcome({"splits": sizes}, cover_faults([np.load(path) for path in job.out.glob("*.npy")], images))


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
    return [error("splits-overlap", f"{fault}; this is a fault in capflow, please report it") for fault in faults]
