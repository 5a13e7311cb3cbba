"""A module for each stage. Its `stages(plan)` gives the stages that the settings call for: none, one or several."""

from dataclasses import replace
from pathlib import Path
from typing import Any

from capflow.config.settings import Settings
from capflow.pipeline.stage import Plan, Stage
from capflow.pipeline.stages import (
    annotations,
    assignment,
    captions,
    coco_index,
    downloads,
    embeddings,
    export,
    features,
    images,
    labels,
    map_file,
    raw_files,
    raw_images,
    reference_images,
    release,
    report,
    selection,
    splits,
    vocab,
)

# Each comes after those that it needs.
_MODULES = (
    raw_files,
    captions,
    downloads,
    raw_images,
    images,
    reference_images,
    embeddings,
    features,
    annotations,
    selection,
    assignment,
    vocab,
    labels,
    coco_index,
    splits,
    release,
    map_file,
    report,
    export,
)


def plan_stages(folder: Path, settings: Settings) -> dict[str, Stage[Any]]:
    planned: dict[str, Stage[Any]] = {}
    for module in _MODULES:
        for stage in module.stages(Plan(folder, settings, dict(planned))):
            # The records of `downloads`, where there is such a stage, take the place of those of `captions`.
            needs = (*stage.needs, "downloads") if "captions" in stage.needs else stage.needs
            planned[stage.name] = replace(stage, needs=tuple(need for need in needs if need in planned))
    return planned
