"""The stages `raw_captions` and `raw_annotations`: the user's files, observed where they lie."""

from collections.abc import Iterator

import msgspec

from capflow.errors import DataError
from capflow.findings import error
from capflow.pipeline.input_digests import MISSING
from capflow.pipeline.stage import Context, Inputs, Plan, Stage, StageOutput


class RawFilesParameters(msgspec.Struct, frozen=True):
    files: list[str]


class RawFile(msgspec.Struct):
    file: str
    bytes: int
    sha256: str


class RawFilesResult(msgspec.Struct):
    files: list[RawFile]


def stages(plan: Plan) -> Iterator[Stage[RawFilesParameters]]:
    settings = plan.settings
    for name, description, files in [
        ("raw_captions", "The caption files and split lists", settings.captions + settings.split_lists),
        ("raw_annotations", "The COCO annotation files", settings.annotations),
    ]:
        if files:
            yield Stage(
                name,
                f"{description}, where the user keeps them.",
                RawFilesParameters(files),
                run,
                observe=observe,
                is_observation=True,
                finds_faults=name == "raw_captions",
            )


def observe(parameters: RawFilesParameters, inputs: Inputs) -> dict[str, str]:
    given = zip(parameters.files, inputs.sources(parameters.files), strict=True)
    return {text: inputs.digests.of(source.path) for text, source in given}


def run(parameters: RawFilesParameters, context: Context) -> StageOutput[RawFilesResult]:
    digests = observe(parameters, context)
    paths = {
        text: source.path for text, source in zip(parameters.files, context.sources(parameters.files), strict=True)
    }
    if gone := [path for text, path in paths.items() if digests[text] == MISSING]:
        remedy = "restore it, or correct the path in capflow.toml"
        raise DataError(error("missing-file", "there is no such file", remedy, file=path) for path in gone)
    files = [RawFile(text, path.stat().st_size if path.is_file() else 0, digests[text]) for text, path in paths.items()]
    return StageOutput(RawFilesResult(files), observed=digests)
