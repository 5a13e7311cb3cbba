"""The schedule and the sensor. Both ask the stamps, as `capflow status` does, and start no run for nothing."""

from zoneinfo import ZoneInfo

import dagster as dg

from capflow.config.settings import Settings
from capflow.errors import UsageError
from capflow.orchestration.assets import DatasetGraph
from capflow.pipeline.locks import is_locked
from capflow.pipeline.workspace import Workspace


def schedules(graph: DatasetGraph) -> list[dg.ScheduleDefinition]:
    settings = graph.settings
    if not settings.schedule:
        return []
    check_schedule(settings)

    def tick(context: dg.ScheduleEvaluationContext) -> dg.RunRequest | dg.SkipReason:
        return _run_or_skip(graph, Workspace(graph.folder))

    schedule = dg.ScheduleDefinition(
        name=f"{settings.name}_schedule",
        description="Builds the dataset if an input or a setting has changed.",
        job=graph.job,
        cron_schedule=settings.schedule,
        execution_timezone=settings.timezone,
        execution_fn=tick,
        default_status=dg.DefaultScheduleStatus.RUNNING,
    )
    return [schedule]


def check_schedule(settings: Settings) -> None:
    try:
        ZoneInfo(settings.timezone)
    except (KeyError, ValueError, OSError):
        raise UsageError(f"timezone is {settings.timezone!r}; use a name such as UTC or Europe/Paris") from None
    try:
        dg.ScheduleDefinition(job_name="any", cron_schedule=settings.schedule)
    except dg.DagsterInvalidDefinitionError:
        raise UsageError(
            f'schedule is {settings.schedule!r}; give five cron fields, such as "0 2 * * *" for 02:00 each day'
        ) from None


def input_sensor(graph: DatasetGraph) -> dg.SensorDefinition:
    def tick(context: dg.SensorEvaluationContext) -> dg.RunRequest | dg.SkipReason:
        workspace = Workspace(graph.folder)
        answer = _run_or_skip(graph, workspace)
        if isinstance(answer, dg.RunRequest):
            # Faulty inputs stay stale, and would otherwise fail anew at every tick.
            if (state := workspace.input_state()) == context.cursor:
                return dg.SkipReason("A run has already tried these inputs and settings; waiting for a change.")
            context.update_cursor(state)
        return answer

    return dg.SensorDefinition(
        name=f"{graph.settings.name}_inputs",
        description="Builds the dataset soon after an input or a setting changes.",
        job=graph.job,
        evaluation_fn=tick,
        default_status=dg.DefaultSensorStatus.RUNNING if graph.settings.watch else dg.DefaultSensorStatus.STOPPED,
    )


def _run_or_skip(graph: DatasetGraph, workspace: Workspace) -> dg.RunRequest | dg.SkipReason:
    if is_locked(workspace.folder):
        return dg.SkipReason("A build is running.")
    if workspace.latest and not workspace.stale():
        return dg.SkipReason(f"Nothing has changed since {workspace.latest.name}.")
    return dg.RunRequest(tags=graph.all_splits)
