"""What is made from a published version: its report and its exports."""

from capflow.exports.report.page import write_report
from capflow.pipeline.job import Job, Outcome
from capflow.pipeline.plan import REPORT_NAME
from capflow.versions.folder import find_version


def report(job: Job) -> Outcome:
    path = job.workspace.folder / REPORT_NAME
    write_report(find_version(job.workspace.folder), path)
    return Outcome({"file": str(path), "bytes": path.stat().st_size}, watched=[path.name])


def export(job: Job) -> Outcome:
    from capflow.exports.formats import export
    from capflow.loading.dataset import open_dataset

    folder, form = job.workspace.folder, job.stage.settings["to"]
    paths = export(open_dataset(folder), form, folder / "exports" / form, job.sources(job.settings.images))
    files = [{"file": path.name, "bytes": path.stat().st_size} for path in paths]
    return Outcome(
        {"folder": str(folder / "exports" / form), "files": files[:100]},
        watched=[str(path.relative_to(folder)) for path in paths],
    )
