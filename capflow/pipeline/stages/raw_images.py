"""The stage `raw_images`: the picture files that the captions name, observed where they lie."""

from collections.abc import Iterator, Sequence

import msgspec
import pyarrow as pa

from capflow.config.values import Source
from capflow.errors import DataError
from capflow.findings import error
from capflow.pipeline.input_digests import state_of
from capflow.pipeline.stage import Context, Inputs, Plan, Stage, StageOutput
from capflow.sources.picture_refs import picture_paths


class RawImagesParameters(msgspec.Struct, frozen=True):
    images: list[str]


class PictureFolder(msgspec.Struct):
    split: str
    folder: str


class RawImagesResult(msgspec.Struct):
    row_count: int
    folders: list[PictureFolder]


def stages(plan: Plan) -> Iterator[Stage[RawImagesParameters]]:
    if plan.settings.images:
        yield Stage(
            "raw_images",
            "The picture files that the captions name.",
            plan.parameters(RawImagesParameters),
            run,
            needs=("captions",),
            observe=observe,
            is_observation=True,
            is_slow_to_observe=True,
            finds_faults=True,
        )


def observe(parameters: RawImagesParameters, inputs: Inputs) -> dict[str, str]:
    images = inputs.records().images(["root", "file_path"], checked=False)
    return {"a picture": state_of(picture_paths(images, inputs.sources(parameters.images)))[0]}


def run(parameters: RawImagesParameters, context: Context) -> StageOutput[RawImagesResult]:
    roots, records = context.sources(parameters.images), context.records()
    _require_locations(records.images(["key", "file_path"]), roots)
    folders = [PictureFolder(root.split or "all", str(root.path)) for root in roots]
    return StageOutput(RawImagesResult(records.image_count, folders), observed=observe(parameters, context))


def _require_locations(images: pa.Table, roots: Sequence[Source]) -> None:
    faults = [
        error("missing-folder", "there is no such folder of pictures", "correct --images", file=root.path)
        for root in roots
        if not root.path.is_dir()
    ]
    if nameless := images["file_path"].null_count:
        first = images["key"].filter(images["file_path"].is_null())[0].as_py()
        cause = f"{nameless:,} images, such as {first}, have no file name"
        faults.append(error("no-file-name", cause, "add the names, or leave out --images", where=first))
    if faults:
        raise DataError(faults)
