"""An asset for each stage of a dataset, and the jobs that run them all.

`splits` alone has partitions, and Dagster asks which to run whenever such an asset is selected. So it stands beside
`release`, in a group of its own and outside the jobs, and the step of `release` does whatever splits are left to do.
"""

from collections.abc import Generator, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import dagster as dg
import msgspec

from capflow.errors import CapflowError, DataError
from capflow.execution.blobs import digest_of
from capflow.findings import Finding, errors_in
from capflow.orchestration.metadata import Metadata, facts_metadata, failure_of, findings_metadata, stage_metadata
from capflow.pipeline.runner import BlockedError, Listener, RunOptions, StageRun
from capflow.pipeline.stage import Check, Stage
from capflow.pipeline.stages.splits import SplitCounts, SplitsResult
from capflow.pipeline.stamps import Stamp, read_stamp
from capflow.pipeline.steps import run_splits, run_step, stages_due_before
from capflow.pipeline.workspace import Workspace, plain_parameters

SPLITS, RELEASE = "splits", "release"
FRESH_TAG = "capflow/fresh"
DATA_VERSION_TAG = "dagster/data_version"

Event = dg.MaterializeResult[Any] | dg.AssetCheckResult


class DatasetGraph:
    """The graph as the settings stand when it is loaded. A run reads them again, so it never builds from old ones.

    `upstream` are other people's assets, which write the dataset's inputs.
    """

    def __init__(
        self,
        workspace: Workspace,
        options: RunOptions | None = None,
        listener: Listener | None = None,
        upstream: Sequence[dg.AssetKey] = (),
    ) -> None:
        self.folder, self.settings, self.name = workspace.folder, workspace.settings, workspace.settings.name
        self.stages, self.upstream = workspace.stages, list(upstream)
        self._workspace, self._options, self._listener = workspace, options or RunOptions(), listener or Listener()
        self.assets = [self._asset(stage) for name, stage in self.stages.items() if name != SPLITS]
        self.build_job = self._job(
            "build", "Brings every stage up to date, and publishes a version if the data changed."
        )
        self.fresh_job = self._job(
            "fresh",
            "Starts splits and token ids anew: held-out images may move into training, and checkpoints stop fitting.",
            {FRESH_TAG: "true"},
        )

    def key(self, stage: str) -> dg.AssetKey:
        return dg.AssetKey([self.name, stage])

    def materializations(
        self, instance: dg.DagsterInstance, name: str, stamp: Stamp, metadata: Metadata
    ) -> list[dg.AssetMaterialization]:
        """The events for a stage that no step of its own has reported."""
        tags = {DATA_VERSION_TAG: stamp.digest} | self._provenance(instance, name, stamp)
        if name != SPLITS:
            return [dg.AssetMaterialization(self.key(name), metadata=metadata, tags=tags)]
        return [
            dg.AssetMaterialization(
                self.key(name), None, _split_metadata(split), split.split, tags | {DATA_VERSION_TAG: split.digest}
            )
            for split in msgspec.json.decode(stamp.result, type=SplitsResult).splits
        ]

    def splits_asset(self) -> dg.AssetsDefinition:
        stage, manifest = self.stages[SPLITS], self._workspace.manifest
        names = dict.fromkeys([*stage.parameters.names, *(manifest.counts.splits if manifest else ())])
        spec = self._spec(stage, f"{self.name}_{SPLITS}", dg.StaticPartitionsDefinition(list(names)))

        @dg.multi_asset(name=f"{self.name}__{SPLITS}", specs=[spec], backfill_policy=dg.BackfillPolicy.single_run())
        def materialize(context: dg.AssetExecutionContext) -> Iterator[Event]:
            options = self._options_of(context)
            if not (context.has_partition_key or context.has_partition_key_range):
                result, _ = yield from self._bring_up_to_date(context, SPLITS, options)
                self._report(context, SPLITS, result)
                yield dg.MaterializeResult(asset_key=spec.key, data_version=dg.DataVersion(result.stamp.digest))
                return
            yield from self._catch_up(context, SPLITS, options)
            splits = run_splits(self.folder, context.partition_keys, options)
            for split in splits:
                context.add_asset_metadata(_split_metadata(split), spec.key, partition_key=split.split)
            digest = splits[0].digest if len(splits) == 1 else digest_of(splits)
            yield dg.MaterializeResult(asset_key=spec.key, data_version=dg.DataVersion(digest))

        return materialize

    def _job(self, verb: str, description: str, tags: Mapping[str, str] | None = None) -> Any:
        return dg.define_asset_job(
            f"{self.name}_{verb}",
            self.assets,
            description=description,
            tags=tags,  # A run launched from the UI gets these, but no `run_tags`.
            executor_def=dg.in_process_executor,
        )

    def _parents(self, name: str) -> list[str]:
        """Dagster's staleness goes down one edge only, so `release` has an edge from every input."""
        if name != RELEASE:
            return list(self.stages[name].needs)
        inputs = [earlier for earlier in self._workspace.ancestors(name) if self.stages[earlier].is_observation]
        return [*inputs, *(need for need in (*self.stages[SPLITS].needs, *self.stages[name].needs) if need != SPLITS)]

    def _foreign_parents(self, name: str) -> list[dg.AssetKey]:
        return self.upstream if self.stages[name].is_observation else []

    def _checks(self, name: str) -> tuple[Check, ...]:
        """Those of `splits` concern all its partitions together, and go with the step that has them all."""
        if name == SPLITS:
            return ()
        return self.stages[name].checks + (self.stages[SPLITS].checks if name == RELEASE else ())

    def _spec(self, stage: Stage[Any], group: str, partitions: dg.PartitionsDefinition | None = None) -> dg.AssetSpec:
        return dg.AssetSpec(
            self.key(stage.name),
            deps=[*map(self.key, dict.fromkeys(self._parents(stage.name))), *self._foreign_parents(stage.name)],
            description=stage.description,
            code_version=_code_version(stage.version, plain_parameters(stage)),
            group_name=group,
            partitions_def=partitions,
        )

    def _asset(self, stage: Stage[Any]) -> dg.AssetsDefinition:
        key, checks = self.key(stage.name), self._checks(stage.name)

        @dg.multi_asset(
            name=f"{self.name}__{stage.name}",
            specs=[self._spec(stage, self.name)],
            check_specs=[
                dg.AssetCheckSpec(check.name, asset=key, description=check.description, blocking=check.blocking)
                for check in checks
            ],
        )
        def materialize(context: dg.AssetExecutionContext) -> Iterator[Event]:
            result, caught_up = yield from self._bring_up_to_date(context, stage.name, self._options_of(context))
            yield dg.MaterializeResult(
                asset_key=key,
                metadata=stage_metadata(result),
                data_version=dg.DataVersion(result.stamp.digest),
                # The checks of `splits` have passed, or the step would have stopped.
                check_results=[_check_result(key, c, result.findings if c in stage.checks else []) for c in checks],
            )
            if caught_up:
                # Dagster noted the versions of the parents when the step began, and would call the asset stale.
                self._report(context, stage.name, result)

        return materialize

    def _options_of(self, context: dg.AssetExecutionContext) -> RunOptions:
        run = context.run
        return replace(self._options, id=run.run_id, fresh=run.run_id if run.tags.get(FRESH_TAG) == "true" else None)

    def _bring_up_to_date(
        self, context: dg.AssetExecutionContext, name: str, options: RunOptions
    ) -> Generator[Event, None, tuple[StageRun, bool]]:
        caught_up = yield from self._catch_up(context, name, options)
        return (yield from self._run(name, name, options)), caught_up

    def _catch_up(
        self, context: dg.AssetExecutionContext, name: str, options: RunOptions
    ) -> Generator[Event, None, bool]:
        """Runs the earlier stages that the run has left out. Returns whether one of the asset's parents changed."""
        changed = False
        for earlier in stages_due_before(self.folder, name, options):
            result = yield from self._run(earlier, name, options)
            if earlier in self.stages and (earlier == SPLITS or not result.reused):
                self._report(context, earlier, result)
                changed = changed or earlier in self._parents(name)
        return changed

    def _run(self, name: str, step: str, options: RunOptions) -> Generator[Event, None, StageRun]:
        try:
            return run_step(self.folder, name, options, self._listener)
        except CapflowError as caught:
            # Raised in here, the failure would carry this one into Dagster's log, credentials and all.
            fault = caught
        findings = fault.findings if isinstance(fault, DataError) else []
        for check in self._checks(step):
            # A stage that broke off cannot vouch for the checks that have no finding.
            is_judged = isinstance(fault, BlockedError) or check.failures(findings)
            if is_judged and name in self.stages and check in self.stages[name].checks:
                yield _check_result(self.key(step), check, findings)
        raise failure_of(fault, "" if name == step else f"{step} needs {name}, which failed:\n")

    def _report(self, context: dg.AssetExecutionContext, name: str, result: StageRun) -> None:
        for event in self.materializations(context.instance, name, result.stamp, stage_metadata(result)):
            context.log_event(event)

    def _provenance(self, instance: dg.DagsterInstance, name: str, stamp: Stamp) -> dict[str, str]:
        """The tags by which Dagster tells whether an asset is stale."""
        versions = {key: recorded_version(instance, key) for key in self._foreign_parents(name)}
        for parent in self._parents(name):
            stored = read_stamp(self._workspace.stage_folder(parent))
            versions[self.key(parent)] = stamp.upstream.get(parent, stored.digest if stored else None)
        tags = {"dagster/code_version": _code_version(stamp.stage_version, stamp.parameters)}
        for key, version in versions.items():
            tags[f"dagster/input_data_version/{key.to_user_string()}"] = version or "INITIAL"
            tags[f"dagster/input_event_pointer/{key.to_user_string()}"] = "NULL"
        return tags


def recorded_version(instance: dg.DagsterInstance, key: dg.AssetKey) -> str | None:
    entry = instance.get_latest_materialization_event(key)
    event = entry.asset_materialization if entry else None
    return (event.tags or {}).get(DATA_VERSION_TAG) if event else None


def _code_version(stage_version: int, parameters: Mapping[str, Any]) -> str:
    return f"{stage_version}-{digest_of(parameters)[:12]}"


def _split_metadata(split: SplitCounts) -> Metadata:
    return facts_metadata({"dagster/partition_row_count": split.images, "captions": split.captions})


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
