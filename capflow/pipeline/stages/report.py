"""The stage `report`: one page on the latest version."""

from collections.abc import Iterator

import msgspec

from capflow.pipeline.stage import Context, Plan, Stage, StageOutput
from capflow.pipeline.stages.map_file import MapParameters
from capflow.records.file_names import REPORT


class ReportParameters(msgspec.Struct, frozen=True):
    pass


class ReportResult(msgspec.Struct):
    file: str
    bytes: int


def stages(plan: Plan) -> Iterator[Stage[ReportParameters]]:
    description = "One HTML page to review the latest version: findings, changes, what is left out, and a gallery."
    maps = [name for name, stage in plan.earlier.items() if isinstance(stage.parameters, MapParameters)]
    yield Stage("report", description, ReportParameters(), run, needs=("release", *maps), version=2)


def run(parameters: ReportParameters, context: Context) -> StageOutput[ReportResult]:
    from capflow.exports.report.page import write_report
    from capflow.pipeline.build_report import build_facts
    from capflow.pipeline.workspace import Workspace

    # The page shows what earlier stages found. The release's digest covers them all, so they need no place in the key.
    workspace, path = Workspace(context.folder), context.folder / REPORT
    write_report(workspace.latest, path, build_facts(workspace, context.budget, context.scratch))
    return StageOutput(ReportResult(str(path), path.stat().st_size), watched=[REPORT])
