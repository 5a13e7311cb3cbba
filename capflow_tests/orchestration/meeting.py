"""A job for Dagster's multiprocess executor, in which two stages can end only if they run at the same time."""

import multiprocessing
from pathlib import Path

import dagster as dg

from capflow.orchestration import definitions
from capflow.pipeline.stages import export, report
from capflow_tests.scenes import wait_for


def meeting_job(folder):
    # The test's own process calls this too, and must keep the real stages.
    if multiprocessing.parent_process():
        for stage in (export, report):
            stage.run = after_meeting(stage.run, Path(folder).parent / "arrivals" / stage.__name__)
    job = dg.define_asset_job("meeting", [dg.AssetKey(["data", name]) for name in ("release", "export_coco", "report")])
    theirs = dg.Definitions(jobs=[job], executor=dg.multiprocess_executor.configured({"max_concurrent": 2}))
    return dg.Definitions.merge(theirs, definitions([folder])).resolve_job_def("meeting")


def after_meeting(run, arrival):
    def meet_and_run(*given):
        arrival.write_text(str(multiprocessing.current_process().pid))
        wait_for(lambda: len(list(arrival.parent.iterdir())) == 2)
        return run(*given)

    return meet_and_run
