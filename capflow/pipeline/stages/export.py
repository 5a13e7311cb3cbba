"""A stage for each export that the settings keep current."""

from collections.abc import Iterator

import msgspec

from capflow.pipeline.stage import Context, Plan, Stage, StageOutput
from capflow.records.file_names import EXPORTS

_MOST_FILES_SHOWN = 100


class ExportParameters(msgspec.Struct, frozen=True):
    to: str
    images: list[str]


class ExportedFile(msgspec.Struct):
    file: str
    bytes: int


class ExportResult(msgspec.Struct):
    folder: str
    files: list[ExportedFile]


def stages(plan: Plan) -> Iterator[Stage[ExportParameters]]:
    for form in plan.settings.exports:
        description = f"The latest version as {form}, in `{EXPORTS}/{form}`."
        yield Stage(f"export_{form}", description, plan.parameters(ExportParameters, to=form), run, needs=("release",))


def run(parameters: ExportParameters, context: Context) -> StageOutput[ExportResult]:
    from capflow.exports.formats import export
    from capflow.loading.dataset import open_dataset

    out = context.folder / EXPORTS / parameters.to
    paths = export(open_dataset(context.folder), parameters.to, out, context.sources(parameters.images))
    files = [ExportedFile(path.name, path.stat().st_size) for path in paths[:_MOST_FILES_SHOWN]]
    return StageOutput(ExportResult(str(out), files), watched=[str(path.relative_to(context.folder)) for path in paths])
