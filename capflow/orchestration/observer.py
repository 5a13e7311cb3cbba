"""The sensor that keeps the graph true to the dataset's folder and its inputs. It starts no run."""

import dagster as dg

from capflow.errors import CapflowError
from capflow.orchestration.assets import DATA_VERSION_TAG, SPLITS, DatasetGraph, recorded_version
from capflow.orchestration.metadata import facts_metadata, result_metadata, without_credentials
from capflow.orchestration.run_history import import_runs
from capflow.pipeline.locks import is_locked
from capflow.pipeline.lookout import Look, Lookout
from capflow.pipeline.runner import visitors
from capflow.pipeline.stamps import Stamp
from capflow.pipeline.workspace import Workspace

_INTERVAL_SECONDS = 15


def observer(graph: DatasetGraph, lookout: Lookout) -> dg.SensorDefinition:
    def tick(context: dg.SensorEvaluationContext) -> dg.SensorResult | dg.SkipReason:
        if is_locked(graph.folder):
            return dg.SkipReason("A build is running.")
        cursor, runs = import_runs(graph.folder, context.instance, context.cursor), visitors(graph.folder)
        try:
            events = _corrections(graph, context.instance, lookout.look() or lookout.earlier_look())
        except CapflowError as fault:
            return dg.SensorResult(cursor=cursor, skip_reason=without_credentials(str(fault)))
        if events and visitors(graph.folder) == runs and not is_locked(graph.folder):
            return dg.SensorResult(cursor=cursor, asset_events=list(events))
        return dg.SensorResult(cursor=cursor, skip_reason="Nothing to report.")

    return dg.SensorDefinition(
        name=f"{graph.name}_observer",
        description="Marks assets as stale when an input changes, and shows builds that were recorded elsewhere.",
        evaluation_fn=tick,
        minimum_interval_seconds=_INTERVAL_SECONDS,
        default_status=dg.DefaultSensorStatus.RUNNING,
    )


def _corrections(graph: DatasetGraph, instance: dg.DagsterInstance, look: Look | None) -> list[dg.AssetMaterialization]:
    """An event for each asset whose data version in Dagster is not the one on the disk."""
    workspace, events = Workspace(graph.folder), []
    for name, stage in graph.stages.items():
        stamp = workspace.stamp(name)
        was_seen = look is not None and (name in look.changed or name in look.unchanged)
        if stamp is None or (stage.is_observation and not was_seen and recorded_version(instance, graph.key(name))):
            continue
        changed = look.changed.get(name) if look else None
        events += [e for e in _events_of(graph, instance, name, stamp, changed) if not _is_recorded(instance, e)]
    return events


def _events_of(
    graph: DatasetGraph, instance: dg.DagsterInstance, name: str, stamp: Stamp, changed: str | None
) -> list[dg.AssetMaterialization]:
    if not changed:
        return graph.materializations(instance, name, stamp, {} if name == SPLITS else result_metadata(stamp))
    (event,) = graph.materializations(instance, name, stamp, {})
    metadata = facts_metadata({"observed": "The files have changed since the last build."})
    tags = {**(event.tags or {}), DATA_VERSION_TAG: changed}
    return [dg.AssetMaterialization(event.asset_key, metadata=metadata, tags=tags)]


def _is_recorded(instance: dg.DagsterInstance, event: dg.AssetMaterialization) -> bool:
    partitions = [event.partition] if event.partition else None
    records = instance.fetch_materializations(dg.AssetRecordsFilter(event.asset_key, partitions), limit=1).records
    recorded = records[0].asset_materialization if records else None
    if recorded and event.partition and recorded.metadata.items() >= event.metadata.items():
        # Partitions that one run made together share a data version.
        return True
    return bool(recorded and (recorded.tags or {}).get(DATA_VERSION_TAG) == (event.tags or {})[DATA_VERSION_TAG])
