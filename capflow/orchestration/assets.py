"""An asset for each stage of a dataset, and the job that runs them all."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import dagster as dg

from capflow.errors import CapflowError, DataError
from capflow.execution.blobs import digest_of
from capflow.findings import Finding, errors_in
from capflow.orchestration.metadata import findings_metadata, stage_metadata
from capflow.pipeline.runner import Listener, RunOptions, StageRun, run_stage
from capflow.pipeline.stage import Check, Stage
from capflow.pipeline.workspace import Workspace

PARTITIONED_STAGE = "splits"

Event = dg.MaterializeResult[Any] | dg.AssetCheckResult


class DatasetGraph:
    """The graph as the settings stand when it is loaded. A run reads them again, so it never builds from old ones."""

    def __init__(
        self, workspace: Workspace, options: RunOptions | None = None, listener: Listener | None = None
    ) -> None:
        self.folder, self.settings = workspace.folder, workspace.settings
        self._options, self._listener = options or RunOptions(), listener or Listener()
        published = workspace.manifest.counts.splits if workspace.manifest else {}
        named = workspace.stages[PARTITIONED_STAGE].parameters.names
        self._splits = list(dict.fromkeys([*named, *published]))
        self.assets = [self._asset(stage) for stage in workspace.stages.values()]
        self.job = dg.define_asset_job(
            f"{self.settings.name}_build",
            self.assets,
            description="Brings every stage up to date, and publishes a version if the data changed.",
            executor_def=dg.in_process_executor,
        )

    @property
    def all_splits(self) -> dict[str, str]:
        """The run tags that cover every partition in one run."""
        return {
            "dagster/asset_partition_range_start": self._splits[0],
            "dagster/asset_partition_range_end": self._splits[-1],
        }

    def _key(self, stage: str) -> dg.AssetKey:
        return dg.AssetKey([self.settings.name, stage])

    def _asset(self, stage: Stage[Any]) -> dg.AssetsDefinition:
        key, partitioned = self._key(stage.name), stage.name == PARTITIONED_STAGE
        spec = dg.AssetSpec(
            key,
            deps=[self._key(need) for need in stage.needs],
            description=stage.description,
            code_version=f"{stage.version}-{digest_of(stage.parameters)[:12]}",
            group_name=self.settings.name,
            partitions_def=dg.StaticPartitionsDefinition(self._splits) if partitioned else None,
        )

        @dg.multi_asset(
            name=f"{self.settings.name}__{stage.name}",
            specs=[spec],
            check_specs=[
                dg.AssetCheckSpec(check.name, asset=key, description=check.description, blocking=check.blocking)
                for check in stage.checks
            ],
            backfill_policy=dg.BackfillPolicy.single_run() if partitioned else None,
        )
        def materialize(context: dg.AssetExecutionContext) -> Iterator[Event]:
            try:
                result = run_stage(
                    self.folder, stage.name, replace(self._options, id=context.run.run_id), self._listener
                )
            except CapflowError as fault:
                findings = fault.findings if isinstance(fault, DataError) else []
                yield from (_check_result(key, check, findings) for check in stage.checks if check.failures(findings))
                raise dg.Failure(str(fault), findings_metadata(findings), allow_retries=False) from None
            if partitioned:
                self._describe_splits(context, key, result)
            yield dg.MaterializeResult(
                asset_key=key,
                metadata=stage_metadata(result),
                data_version=dg.DataVersion(result.stamp.digest),
                check_results=[_check_result(key, check, result.findings) for check in stage.checks],
            )

        return materialize

    def _describe_splits(self, context: dg.AssetExecutionContext, key: dg.AssetKey, result: StageRun) -> None:
        rows: Any = result.stamp.figures["splits"]
        for row in rows:
            metadata = {"dagster/partition_row_count": row["images"], "captions": row["captions"]}
            if row["split"] in context.partition_keys:
                context.add_asset_metadata(metadata, key, partition_key=row["split"])
            elif row["split"] not in self._splits:
                # A source's records named it after the graph was loaded; it is a partition from the next load on.
                context.log_event(dg.AssetMaterialization(key, metadata=metadata, partition=row["split"]))


def _check_result(key: dg.AssetKey, check: Check, findings: Sequence[Finding]) -> dg.AssetCheckResult:
    failures = check.failures(findings)
    only_warns = not errors_in(failures) if failures else not check.blocking
    return dg.AssetCheckResult(
        asset_key=key,
        check_name=check.name,
        passed=not failures,
        severity=dg.AssetCheckSeverity.WARN if only_warns else dg.AssetCheckSeverity.ERROR,
        metadata=findings_metadata(failures),
    )
