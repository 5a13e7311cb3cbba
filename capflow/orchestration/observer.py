"""The sensor that keeps the graph true to the dataset's folder and its inputs. It starts no run."""

from collections.abc import Iterator

import dagster as dg

from capflow.errors import CapflowError, UsageError
from capflow.execution.blobs import digest_of
from capflow.orchestration.assets import DatasetGraph
from capflow.orchestration.lineage import DATA_VERSION_TAG, RELEASE, SPLITS, AssetLineage, recorded_version
from capflow.orchestration.metadata import facts_metadata, fault_text, result_metadata
from capflow.orchestration.run_history import import_runs
from capflow.pipeline.locks import is_locked
from capflow.pipeline.lookout import Look, Lookout
from capflow.pipeline.runner import visitors
from capflow.pipeline.workspace import Workspace

_INTERVAL_SECONDS = 15


def observer(graph: DatasetGraph, lookout: Lookout) -> dg.SensorDefinition:
    def tick(context: dg.SensorEvaluationContext) -> dg.SensorResult | dg.SkipReason:
        if is_locked(graph.folder):
            return dg.SkipReason("A build is running.")
        cursor, runs = import_runs(graph.folder, context.instance, context.cursor), visitors(graph.folder)
        try:
            events = list(_missing_events(graph, context.instance, lookout.look() or lookout.earlier_look()))
        except UsageError as fault:
            events = list(_unusable_settings(graph, context.instance, fault))
        except CapflowError as fault:
            return dg.SensorResult(cursor=cursor, skip_reason=fault_text(fault))
        # A run that began meanwhile reports newer facts than these.
        if events and visitors(graph.folder) == runs and not is_locked(graph.folder):
            return dg.SensorResult(cursor=cursor, asset_events=[*events])
        return dg.SensorResult(cursor=cursor, skip_reason="Nothing to report.")

    return dg.SensorDefinition(
        name=f"{graph.name}_observer",
        description="Marks assets as stale when an input changes, and shows builds that were recorded elsewhere.",
        evaluation_fn=tick,
        minimum_interval_seconds=_INTERVAL_SECONDS,
        default_status=dg.DefaultSensorStatus.RUNNING,
    )


def _missing_events(
    graph: DatasetGraph, instance: dg.DagsterInstance, look: Look | None
) -> Iterator[dg.AssetMaterialization]:
    """An event for each asset of which Dagster's record is not what the disk says. A slow disk gives no `look`."""
    workspace = Workspace(graph.folder)
    lineage = AssetLineage(workspace, graph.name, graph.upstream)
    for name, version in look.user_files.items() if look else ():
        if name in graph.user_files and recorded_version(instance, lineage.key(name)) != version:
            yield lineage.file_event(name, version)
    for name in graph.stages:
        if name not in workspace.stages or (stamp := workspace.stamp(name)) is None:
            continue
        if look and name in look.changed:
            if recorded_version(instance, lineage.key(name)) != look.changed[name]:
                yield lineage.change_event(instance, name, stamp, look.changed[name])
        elif not _may_know_better(instance, workspace, lineage, name, look):
            events = lineage.stage_events(instance, name, stamp, result_metadata(stamp))
            yield from (event for event in events if not _is_recorded(instance, event, lineage.tags(name, stamp)))


def _unusable_settings(
    graph: DatasetGraph, instance: dg.DagsterInstance, fault: UsageError
) -> Iterator[dg.AssetMaterialization]:
    """No run starts while `capflow.toml` is wrong, so a stale `release` is all that the user will see of it."""
    (settings,), version = graph.stages[RELEASE].user_files, digest_of(str(fault))
    if recorded_version(instance, graph.lineage.key(settings.name)) != version:
        yield graph.lineage.file_event(settings.name, version, facts_metadata({"fault": fault_text(fault)}))


def _may_know_better(
    instance: dg.DagsterInstance, workspace: Workspace, lineage: AssetLineage, stage: str, look: Look | None
) -> bool:
    """Whether Dagster's record of a stage may be newer than its stamp, and so must stay."""
    if stage == SPLITS:
        # Materialising one partition renews the stages before `splits`, but not its stamp.
        return not lineage.follows_from_stored(stage)
    if workspace.stages[stage].is_observation and not (look and stage in look.unchanged):
        # This look did not reach the files, and an earlier one may have seen them change.
        return recorded_version(instance, lineage.key(stage)) is not None
    return False


def _is_recorded(instance: dg.DagsterInstance, event: dg.AssetMaterialization, made_from: dict[str, str]) -> bool:
    partitions = [event.partition] if event.partition else None
    records = instance.fetch_materializations(dg.AssetRecordsFilter(event.asset_key, partitions), limit=1).records
    recorded = records[0].asset_materialization if records else None
    if not recorded or not (tags := recorded.tags or {}).items() >= made_from.items():
        return False
    # Partitions that one run made together share a data version, so their figures are compared.
    has_same_figures = bool(event.partition) and recorded.metadata.items() >= event.metadata.items()
    return has_same_figures or tags.get(DATA_VERSION_TAG) == (event.tags or {})[DATA_VERSION_TAG]
