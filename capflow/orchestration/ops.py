"""Two jobs to launch by hand: look at a batch, and check a map file."""

import io
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import cast

import dagster as dg
from pydantic import Field

from capflow.errors import CapflowError
from capflow.findings import errors_in, format_findings
from capflow.orchestration.metadata import facts_metadata, findings_metadata, picture


class SampleConfig(dg.Config):
    dataset: str = Field("", description="A dataset's name or folder. Empty means the first of this code location.")
    split: str = "train"
    batch_size: int = 5
    captions_per_image: int = 5
    start: int = Field(0, description="The position in the split of the batch's first image, from 0.")
    seed: int = 0


class MapConfig(dg.Config):
    path: str = Field(description="The map file.")
    classes: int | None = Field(None, description="Class ids must be below this.")
    root: str | None = Field(None, description="Where the paths start. The default is the map file's folder.")
    check_images: bool = True
    encoding: str | None = None


@contextmanager
def _plain_failures() -> Iterator[None]:
    try:
        yield
    except CapflowError as fault:
        raise dg.Failure(str(fault), allow_retries=False) from None


def sample_batch_job(datasets: Mapping[str, Path]) -> dg.JobDefinition:
    @dg.op(name="sample_batch", out=dg.Out(dg.Nothing))
    def sample(context: dg.OpExecutionContext, config: SampleConfig) -> None:
        """Draws a batch from the latest version by neuraltalk2's rules, and shows it decoded."""
        from capflow.images.sheet import contact_sheet
        from capflow.loading.dataset import open_dataset
        from capflow.loading.preview import preview_batch

        name = config.dataset or next(iter(datasets), "")
        with _plain_failures():
            dataset = open_dataset(datasets.get(name, name))
            batch = preview_batch(
                dataset, config.split, config.batch_size, config.captions_per_image, config.start, config.seed
            )
        rows = [
            {"image": str(image_id), "file": path, "caption": caption}
            for image_id, path, captions in zip(batch.ids, batch.paths, batch.captions, strict=True)
            for caption in captions
        ]
        metadata = facts_metadata(
            {"version": dataset.version or 0, **cast(dict[str, int], batch.bounds), "batch": rows}
        )
        if batch.pictures is not None:
            contact_sheet(batch.pictures[:64], batch.captions[:64]).save(sheet := io.BytesIO(), "JPEG", quality=85)
            metadata["pictures"] = picture(sheet.getvalue())
        context.add_output_metadata(metadata)

    return _job_of(sample)


def validate_map_job() -> dg.JobDefinition:
    @dg.op(name="validate_map", out=dg.Out(dg.Nothing))
    def validate(context: dg.OpExecutionContext, config: MapConfig) -> None:
        """Lists every bad line of a map file with its number, and fails if there is one."""
        from capflow.images.maps import check_map

        with _plain_failures():
            report = check_map(
                config.path,
                classes=config.classes,
                root=config.root,
                images=config.check_images,
                encoding=config.encoding,
            )
        counts = [{"class": label, "samples": count} for label, count in sorted(report.class_counts.items())]
        metadata = facts_metadata({"samples": report.samples, "samples per class": counts})
        metadata |= findings_metadata(report.findings)
        if errors_in(report.findings):
            raise dg.Failure(format_findings(report.findings), metadata, allow_retries=False)
        context.add_output_metadata(metadata)

    return _job_of(validate)


def _job_of(op: dg.OpDefinition) -> dg.JobDefinition:
    # A job's graph shares one namespace with ops, so it cannot have the name that the job and its op have.
    graph = dg.GraphDefinition(name=f"{op.name}_graph", node_defs=[op])
    return graph.to_job(op.name, op.description, executor_def=dg.in_process_executor)
