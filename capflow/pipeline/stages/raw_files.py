"""The stages `raw_captions` and `raw_annotations`: the user's files, observed where they lie."""

from collections.abc import Iterator
from pathlib import Path

import msgspec

from capflow.config.values import Source
from capflow.errors import DataError
from capflow.execution.threads import map_threaded
from capflow.findings import error
from capflow.pipeline.input_digests import MISSING
from capflow.pipeline.stage import Context, Inputs, Plan, Stage, StageOutput
from capflow.sources.mirror import Listing, list_source, update_mirror
from capflow.sources.shard_files import base_of, files_of


class RawFilesParameters(msgspec.Struct, frozen=True):
    files: list[str]
    may_be_shards: bool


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
                RawFilesParameters(files, name == "raw_captions"),
                run,
                observe=observe,
                is_observation=True,
                finds_faults=name == "raw_captions",
            )


def observe(parameters: RawFilesParameters, inputs: Inputs) -> dict[str, str]:
    return _digests(_paths(parameters, inputs), inputs) | _listed(_listings(parameters, inputs))


def run(parameters: RawFilesParameters, context: Context) -> StageOutput[RawFilesResult]:
    listings = _listings(parameters, context)
    for listing in listings.values():
        update_mirror(listing, context.work, context.progress)
    paths = _paths(parameters, context)
    digests = _digests(paths, context)
    if gone := [path for text, path in paths.items() if digests[text] == MISSING]:
        remedy = "restore it, or correct the path in capflow.toml"
        raise DataError(error("missing-file", "there is no such file", remedy, file=path) for path in gone)
    files = [RawFile(text, path.stat().st_size if path.is_file() else 0, digests[text]) for text, path in paths.items()]
    return StageOutput(RawFilesResult(files), observed=digests | _listed(listings))


def observed_name(text: str, source: Source, file: Path) -> str:
    """The name under which one of a source's files is observed: the setting's text, and the file's place in it."""
    return text if file == source.path else f"{text} > {file.relative_to(base_of(source.path)).as_posix()}"


def _paths(parameters: RawFilesParameters, inputs: Inputs) -> dict[str, Path]:
    """A glob without a match stands for itself, and so is missing."""
    paths: dict[str, Path] = {}
    for text, source in zip(parameters.files, inputs.sources(parameters.files), strict=True):
        files = [file.path for file in files_of(source).files] if parameters.may_be_shards else []
        paths |= {observed_name(text, source, file): file for file in files or [source.path]}
    return paths


def _digests(paths: dict[str, Path], inputs: Inputs) -> dict[str, str]:
    return dict(zip(paths, map_threaded(inputs.digests.of, paths.values(), None), strict=True))


def _listings(parameters: RawFilesParameters, inputs: Inputs) -> dict[str, Listing]:
    """What lies at each source's address. The local copies are observed too, like any other file."""
    return {
        source.address: list_source(source.address) for source in inputs.sources(parameters.files) if source.address
    }


def _listed(listings: dict[str, Listing]) -> dict[str, str]:
    return {f"the listing of {address}": listing.digest() for address, listing in listings.items()}
