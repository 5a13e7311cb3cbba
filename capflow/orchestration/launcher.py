"""A build from the command line: the dataset's job, run in this process and recorded like any other."""

from pathlib import Path

import dagster as dg
from sqlalchemy.exc import OperationalError

from capflow.errors import CapflowError
from capflow.orchestration.assets import DatasetGraph
from capflow.orchestration.instance import instance_for_run
from capflow.pipeline.runner import Listener, RunOptions
from capflow.pipeline.workspace import Workspace

_FOLDER_TAG = "capflow/command_line"
_QUIET = {"loggers": {"console": {"config": {"log_level": "CRITICAL"}}}}


def run_build(folder: Path, options: RunOptions, listener: Listener) -> bool:
    """Whether the run succeeded; `listener` hears why not. The caller holds the dataset's lock."""
    graph = DatasetGraph(Workspace(folder), options, listener)
    job = dg.Definitions(assets=graph.assets, jobs=[graph.job]).resolve_job_def(graph.job.name)
    ours = {_FOLDER_TAG: str(graph.folder)}
    try:
        with instance_for_run(folder) as instance:
            _close_abandoned_runs(instance, ours)
            tags = graph.all_splits | ours
            result = job.execute_in_process(_QUIET, instance, raise_on_error=False, tags=tags)
    except dg.DagsterExecutionInterruptedError:
        raise KeyboardInterrupt from None
    except OperationalError as fault:
        raise CapflowError(f"Dagster cannot record the run ({fault.orig}); check its storage and free space") from None
    if not result.success and any(map(_is_interruption, result.all_events)):
        raise KeyboardInterrupt
    return result.success


def _is_interruption(event: dg.DagsterEvent) -> bool:
    fault = getattr(event.event_specific_data, "error", None)
    return bool(fault and fault.cls_name == dg.DagsterExecutionInterruptedError.__name__)


def _close_abandoned_runs(instance: dg.DagsterInstance, tags: dict[str, str]) -> None:
    """A killed build stays "started" and takes a place in the run queue. With the lock ours, none is alive."""
    unfinished = [dg.DagsterRunStatus.NOT_STARTED, dg.DagsterRunStatus.STARTING, dg.DagsterRunStatus.STARTED]
    for run in instance.get_runs(dg.RunsFilter(statuses=unfinished, tags=tags)):
        instance.report_run_failed(run, "The command that ran this build was killed.")
