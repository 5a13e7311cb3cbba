"""The stage `report`: one page on the latest version."""

from collections.abc import Iterator

import msgspec

from capflow.pipeline.stage import Context, Plan, Stage, StageOutput
from capflow.records.file_names import REPORT
from capflow.versions.folder import find_version


class ReportParameters(msgspec.Struct, frozen=True):
    pass


class ReportResult(msgspec.Struct):
    file: str
    bytes: int


def stages(plan: Plan) -> Iterator[Stage[ReportParameters]]:
    description = "One HTML page on the latest version: counts, findings, leaks and a gallery."
    yield Stage("report", description, ReportParameters(), run, needs=("release",))


def run(parameters: ReportParameters, context: Context) -> StageOutput[ReportResult]:
    from capflow.exports.report.page import write_report

    path = context.folder / REPORT
    write_report(find_version(context.folder), path)
    return StageOutput(ReportResult(str(path), path.stat().st_size), watched=[REPORT])
