"""The stage `images`: every picture decoded once."""

from collections.abc import Iterator

import msgspec
import numpy as np

from capflow.errors import DataError
from capflow.images.index import Fit
from capflow.images.sheet import contact_sheet
from capflow.images.store import PictureStore
from capflow.images.store_builder import fill_store, size_findings
from capflow.pipeline.figures import spread_over
from capflow.pipeline.stage import Check, Context, Plan, Stage, StageOutput
from capflow.records.file_names import PICTURES
from capflow.sources.picture_refs import picture_paths

CHECKS = (
    Check("pictures_decode", "Every picture is there and decodes in full.", severity="error", blocking=True),
    Check("pictures_as_stated", "None is left out, and each has the size that its record states.", severity="warning"),
)


class ImagesParameters(msgspec.Struct, frozen=True):
    images: list[str]
    image_size: int
    image_fit: Fit
    skip_bad: bool


class ColourMode(msgspec.Struct):
    mode: str
    pictures: int


class ImagesResult(msgspec.Struct):
    row_count: int
    size: int
    left_out: int
    colour_modes: list[ColourMode]


class ImagesWork(msgspec.Struct):
    decoded: int
    pictures_reused: int


def stages(plan: Plan) -> Iterator[Stage[ImagesParameters]]:
    if "raw_images" in plan.earlier:
        yield Stage(
            "images",
            "Every picture decoded once, as square RGB pixels in HDF5 shards, with its digest and perceptual hash.",
            plan.parameters(ImagesParameters),
            run,
            needs=("captions", "raw_images"),
            checks=CHECKS,
            publishes=(PICTURES,),
            finds_faults=True,
        )


def run(parameters: ImagesParameters, context: Context) -> StageOutput[ImagesResult]:
    records = context.records()
    images = records.images(["key", "root", "file_path", "width", "height"])
    paths = picture_paths(images, context.sources(parameters.images))
    filled = fill_store(
        paths,
        context.out / PICTURES,
        context.cache.folder / PICTURES,
        size=parameters.image_size,
        fit=parameters.image_fit,
        workers=context.budget.workers,
        previous=context.latest.folder / PICTURES if context.latest else None,
        progress=context.progress,
    )
    store = PictureStore(context.out / PICTURES)
    faults = [msgspec.structs.replace(fault, where=images["key"][at].as_py()) for at, fault in filled.faults.items()]
    good = np.flatnonzero(np.asarray(store.index["ok"]))
    if not len(good):
        raise DataError(faults)
    if parameters.skip_bad:
        faults = [fault.skipped() for fault in faults]
    widths, heights = (np.asarray(images[name].fill_null(0)) for name in ("width", "height"))
    positions = good[spread_over(len(good), 12)]
    shown = records.read(positions)
    texts = [[text] for text in shown.captions["text"].take(shown.caption_offsets[:-1]).to_pylist()]
    modes = [ColourMode(*pair) for pair in filled.modes.items()]
    return StageOutput(
        ImagesResult(len(good), parameters.image_size, len(faults), modes),
        faults + size_findings(store.index, widths, heights, paths),
        work=ImagesWork(filled.decoded, filled.reused),
        notes=[f"pictures: {filled.decoded:,} decoded, {filled.reused:,} reused"],
        dropped=faults,
        preview=contact_sheet(store.read(positions), texts) if parameters.image_size else None,
    )
