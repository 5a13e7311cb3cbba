"""Runs and ticks in this process."""

import dagster as dg
from dagster._core.definitions.data_version import CachingStaleStatusResolver
from dagster._core.loader import LoadingContextForTest

from capflow.orchestration import definitions

QUIET = {"loggers": {"console": {"config": {"log_level": "CRITICAL"}}}}


def run_job(folder, instance, job="build", **options):
    job = definitions([folder]).resolve_job_def(f"{folder.name}_{job}")
    return job.execute_in_process(QUIET, instance=instance, raise_on_error=False, **options)


def materialise(folder, instance, *stages, **options):
    """These assets, or all of them."""
    selection = [dg.AssetKey([folder.name, stage]) for stage in stages] or None
    assets = definitions([folder]).assets
    return dg.materialize(assets, QUIET, instance, selection=selection, raise_on_error=False, **options)


def materialised(result):
    events = (event.materialization for event in result.get_asset_materialization_events())
    return {(event.asset_key.path[-1], event.partition): event for event in events}


def failed_checks(result):
    return {check.check_name: check for check in result.get_asset_check_evaluations() if not check.passed}


def failure_of(result):
    return result.get_step_failure_events()[0].step_failure_data.user_failure_data


def ticker(loaded, name, instance):
    """A function that evaluates the sensor or schedule, as the daemon does."""
    cursor = None

    def tick():
        nonlocal cursor
        if name.endswith("schedule"):
            context = dg.build_schedule_context(instance, repository_def=loaded.get_repository_def())
            return loaded.resolve_schedule_def(name).evaluate_tick(context)
        context = dg.build_sensor_context(instance, cursor, definitions=loaded)
        answer = loaded.resolve_sensor_def(name).evaluate_tick(context)
        cursor = answer.cursor
        for event in answer.asset_events:
            instance.report_runless_asset_event(event)
        return answer

    return tick


def unsynced(loaded, instance):
    """The assets that the UI would mark as stale or missing, by the code that it runs for that."""
    graph = loaded.resolve_asset_graph()
    resolver = CachingStaleStatusResolver(instance, graph, LoadingContextForTest(instance))
    return {key.path[-1] for key in graph.get_all_asset_keys() if resolver.get_status(key).value != "FRESH"}
