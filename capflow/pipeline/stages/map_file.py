"""A stage for each map file: every line checked."""

from collections.abc import Iterator
from pathlib import Path

import msgspec

from capflow.config.settings import MapFile, asset_name, resolve
from capflow.images.maps import check_map
from capflow.pipeline.stage import Check, Context, Inputs, Plan, Stage, StageOutput

CHECKS = (Check("map_valid", "Every line names a picture that decodes, and a class in range."),)
_MOST_CLASSES_SHOWN = 1000


class MapParameters(msgspec.Struct, frozen=True):
    map: MapFile
    encoding: str | None


class ClassSize(msgspec.Struct):
    label: int = msgspec.field(name="class")
    samples: int = 0


class MapResult(msgspec.Struct):
    row_count: int
    classes: int
    samples_per_class: list[ClassSize]


def stages(plan: Plan) -> Iterator[Stage[MapParameters]]:
    stems = [asset_name(Path(entry.path).stem) for entry in plan.settings.maps]
    names = [stem if "map" in stem.lower() else f"map_{stem}" for stem in stems]
    for number, (name, entry) in enumerate(zip(names, plan.settings.maps, strict=True), 1):
        yield Stage(
            name if names.count(name) == 1 else f"{name}_{number}",
            "A map file of pictures and class ids, with every line checked.",
            plan.parameters(MapParameters, map=entry),
            run,
            observe=observe,
            checks=CHECKS,
        )


def observe(parameters: MapParameters, inputs: Inputs) -> dict[str, str]:
    return {parameters.map.path: inputs.digests.of(resolve(parameters.map.path, inputs.folder))}


def run(parameters: MapParameters, context: Context) -> StageOutput[MapResult]:
    entry = parameters.map
    report = check_map(
        resolve(entry.path, context.folder),
        classes=entry.classes,
        root=resolve(entry.root, context.folder) if entry.root else None,
        images=entry.check_images,
        encoding=parameters.encoding,
        workers=context.budget.workers,
    )
    sizes = [ClassSize(*pair) for pair in sorted(report.class_counts.items())]
    return StageOutput(
        MapResult(report.samples, len(sizes), sizes[:_MOST_CLASSES_SHOWN]),
        report.findings,
        watched=report.files if entry.check_images else None,
    )
