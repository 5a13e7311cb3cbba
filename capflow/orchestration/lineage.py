"""The edges of a dataset's graph, and the tags by which Dagster tells that an asset is stale.

Each materialisation has a data version, and a tag with the data version of each parent that it was made from. An
asset is stale when a parent has another version by now. Dagster looks no further up than that, so `release` has an
edge from every input.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import dagster as dg
import msgspec

from capflow.execution.blobs import digest_of
from capflow.orchestration.metadata import Metadata, facts_metadata, split_metadata
from capflow.pipeline.stages.splits import SplitsResult
from capflow.pipeline.stamps import Stamp
from capflow.pipeline.workspace import Workspace

SPLITS, RELEASE = "splits", "release"
DATA_VERSION_TAG = "dagster/data_version"


class AssetLineage:
    """`name` starts every asset key. `upstream` are other people's assets, which write the dataset's inputs."""

    def __init__(self, workspace: Workspace, name: str, upstream: Sequence[dg.AssetKey] = ()) -> None:
        self._workspace, self._stages, self._name, self._upstream = workspace, workspace.stages, name, list(upstream)

    def key(self, asset: str) -> dg.AssetKey:
        return dg.AssetKey([self._name, asset])

    def parent_keys(self, stage: str) -> list[dg.AssetKey]:
        files = [files.name for reader in self._readers(stage) for files in self._stages[reader].user_files]
        return [*map(self.key, dict.fromkeys([*files, *self._parent_stages(stage)])), *self._foreign_parents(stage)]

    def tags(self, stage: str, stamp: Stamp) -> dict[str, str]:
        """What the stage was made from. A parent whose version at that time is no longer known gets no tag."""
        stamps = self._stamps_behind(stage, stamp)
        known = {name: earlier.digest for name, earlier in stamps.items()} | stamp.upstream
        versions = {parent: known[parent] for parent in self._parent_stages(stage) if parent in known}
        for reader in self._readers(stage):
            if reader in stamps:
                versions |= self._file_versions(reader, stamps[reader])
        code = {"dagster/code_version": code_version(stamp.stage_version, stamp.parameters)}
        return code | self.parent_tags(versions)

    def parent_tags(self, versions: Mapping[str, str]) -> dict[str, str]:
        return {_version_tag(self.key(parent)): version for parent, version in versions.items()}

    def stage_events(
        self, instance: dg.DagsterInstance, stage: str, stamp: Stamp, metadata: Metadata
    ) -> list[dg.AssetMaterialization]:
        """For a stage that no step of its own has reported: one event, or one for each split."""
        key, tags = self.key(stage), self._tags_without_step(instance, stage, stamp)
        if stage != SPLITS:
            return [dg.AssetMaterialization(key, metadata=metadata, tags=tags | {DATA_VERSION_TAG: stamp.digest})]
        return [
            dg.AssetMaterialization(
                key, None, split_metadata(split), split.split, tags | {DATA_VERSION_TAG: split.digest}
            )
            for split in msgspec.json.decode(stamp.result, type=SplitsResult).splits
        ]

    def change_event(
        self, instance: dg.DagsterInstance, stage: str, stamp: Stamp, version: str
    ) -> dg.AssetMaterialization:
        """For an observation, such as `raw_captions`, whose files have changed since it ran."""
        metadata = facts_metadata({"observed": "The files have changed since the last build."})
        tags = self._tags_without_step(instance, stage, stamp) | {DATA_VERSION_TAG: version}
        return dg.AssetMaterialization(self.key(stage), metadata=metadata, tags=tags)

    def file_events(self, stage: str, stamp: Stamp) -> list[dg.AssetMaterialization]:
        """For the stage's `user_files`, as it read them."""
        return [self.file_event(name, version) for name, version in self._file_versions(stage, stamp).items()]

    def file_event(self, asset: str, version: str, metadata: Metadata | None = None) -> dg.AssetMaterialization:
        # An `AssetObservation` would make nothing stale: Dagster heeds those only from assets that have a step.
        return dg.AssetMaterialization(self.key(asset), metadata=metadata, tags={DATA_VERSION_TAG: version})

    def follows_from_stored(self, stage: str) -> bool:
        """Whether the stage, and each one before it, was made from the outputs that are stored now."""
        workspace = self._workspace
        return all(
            (stamp := workspace.stamp(name)) and stamp.upstream == workspace.upstream_digests(self._stages[name])
            for name in (*workspace.ancestors(stage), stage)
        )

    def _tags_without_step(self, instance: dg.DagsterInstance, stage: str, stamp: Stamp) -> dict[str, str]:
        """`tags`, and those that Dagster itself would add to the result of a step."""
        foreign = {
            _version_tag(key): recorded_version(instance, key) or "INITIAL" for key in self._foreign_parents(stage)
        }
        pointers = {f"dagster/input_event_pointer/{key.to_user_string()}": "NULL" for key in self.parent_keys(stage)}
        return self.tags(stage, stamp) | foreign | pointers

    def _stamps_behind(self, stage: str, stamp: Stamp) -> dict[str, Stamp]:
        """The stamps that tell what the stage was made from. The inputs of `release` are in those of earlier stages."""
        earlier = self._workspace.ancestors(stage) if stage == RELEASE and self.follows_from_stored(stage) else []
        return {name: found for name in earlier if (found := self._workspace.stamp(name))} | {stage: stamp}

    def _file_versions(self, stage: str, stamp: Stamp) -> dict[str, str]:
        return {files.name: files.digest_in(stamp.observed) for files in self._stages[stage].user_files}

    def _readers(self, stage: str) -> list[str]:
        """The stages whose `user_files` are the asset's parents."""
        return [*self._workspace.ancestors(stage), stage] if stage == RELEASE else [stage]

    def _parent_stages(self, stage: str) -> list[str]:
        needs = self._stages[stage].needs
        if stage != RELEASE:
            return list(needs)
        inputs = [earlier for earlier in self._workspace.ancestors(stage) if self._stages[earlier].is_observation]
        return [*inputs, *self._stages[SPLITS].needs, *(need for need in needs if need != SPLITS)]

    def _foreign_parents(self, stage: str) -> list[dg.AssetKey]:
        return self._upstream if self._stages[stage].is_observation else []


def code_version(stage_version: int, parameters: Mapping[str, Any]) -> str:
    return f"{stage_version}-{digest_of(parameters)[:12]}"


def recorded_version(instance: dg.DagsterInstance, key: dg.AssetKey) -> str | None:
    entry = instance.get_latest_materialization_event(key)
    event = entry.asset_materialization if entry else None
    return (event.tags or {}).get(DATA_VERSION_TAG) if event else None


def _version_tag(parent: dg.AssetKey) -> str:
    return f"dagster/input_data_version/{parent.to_user_string()}"
