"""`capflow sample`, `report` and `export`: what is made from a published version."""

from pathlib import Path
from typing import Annotated

from typer import Option

from capflow.cli import options
from capflow.cli.terminal import counted, progress_line, say, say_json
from capflow.config.addresses import require_local
from capflow.config.file import CONFIG_NAME, load_settings
from capflow.config.settings import ExportFormat, sources
from capflow.errors import UsageError
from capflow.files import replacing
from capflow.versions.folder import find_version

Version = Annotated[int | None, Option(metavar="N", help="[default: the latest]")]


def sample(
    folder: options.Folder,
    split: Annotated[str, Option(metavar="NAME")] = "train",
    batch_size: Annotated[int, Option(metavar="N")] = 5,
    captions_per_image: Annotated[int, Option(metavar="N")] = 5,
    start: Annotated[int, Option(metavar="N", help="The first image's position in the split, from 0.")] = 0,
    seed: Annotated[int, Option(metavar="N", help="For the choice of captions.")] = 0,
    output: Annotated[
        Path | None, Option("--output", "-o", metavar="FILE", help="Also draw it, as PNG or JPEG.")
    ] = None,
    version: Version = None,
    as_json: options.Json = False,
) -> None:
    """Show a batch as a trainer would get it, decoded."""
    from capflow.images.sheet import contact_sheet
    from capflow.loading.dataset import open_dataset
    from capflow.loading.preview import preview_batch

    batch = preview_batch(open_dataset(folder, version), split, batch_size, captions_per_image, start, seed)
    if output:
        _prepare(output, ".png", ".jpg", ".jpeg")
        with replacing(output) as scratch:
            contact_sheet(batch.pictures, batch.captions).save(
                scratch, "PNG" if output.suffix.lower() == ".png" else "JPEG"
            )
    images = list(zip(batch.ids, batch.paths, batch.captions, strict=True))
    if as_json:
        records = [{"id": image_id, "file_path": path, "captions": captions} for image_id, path, captions in images]
        say_json({"images": records, "bounds": batch.bounds})
        return
    for image_id, path, captions in images:
        say(f"{path} (id {image_id})" if path else f"id {image_id}", *(f"  {caption}" for caption in captions))
    size, following = batch.bounds["it_max"], batch.bounds["it_pos_now"] - 1
    say(f"{split} has {counted(size, 'image')}; for the next batch, pass --start {following}")


def report(
    folder: options.Folder,
    output: Annotated[Path, Option("--output", "-o", metavar="FILE", help="The page to write.")] = Path("report.html"),
    version: Version = None,
    thumbnails: Annotated[
        int | None, Option(min=0, metavar="N", help="How many images of the gallery get one. [default: 300]")
    ] = None,
) -> None:
    """Write one HTML page on a version, which opens offline."""
    from capflow.exports.report.gallery import THUMBNAILS
    from capflow.exports.report.page import write_report
    from capflow.pipeline.build_report import facts_of_version

    found = find_version(folder, version)
    _prepare(output, ".html", ".htm")
    write_report(found, output, facts_of_version(found), THUMBNAILS if thumbnails is None else thumbnails)
    say(str(output))


def export(
    folder: options.Folder,
    to: Annotated[ExportFormat, Option(case_sensitive=False, help="The format.")],
    output: Annotated[str, Option("--output", "-o", metavar="OUT", help="A folder, or an address in a bucket.")],
    images: options.Images = None,
    with_pictures: Annotated[bool, Option("--with-pictures", help="For parquet: embed the original pictures.")] = False,
    prompt: Annotated[
        str | None, Option(metavar="TEXT", help="For conversations: the question. [default: Describe the image.]")
    ] = None,
    version: Version = None,
    as_json: options.Json = False,
) -> None:
    """Write a version in another tool's format."""
    from capflow.exports import formats
    from capflow.exports.bucket_output import export_to
    from capflow.exports.exported_version import ExportOptions
    from capflow.exports.trainer_folder import training_advice
    from capflow.loading.dataset import open_dataset

    if with_pictures and to != "parquet":
        raise UsageError("--with-pictures is for --to parquet; the other formats always have pictures, or never")
    if prompt is not None and to != "conversations":
        raise UsageError("--prompt is for --to conversations")
    chosen = ExportOptions(with_pictures, ExportOptions.prompt if prompt is None else prompt)
    version_folder = find_version(folder, version)
    dataset, home = open_dataset(version_folder), version_folder.parent
    roots = sources(images or [], Path.cwd())
    for address in filter(None, (root.address for root in roots)):
        require_local(address, "without --images, the copies that the last build made are used")
    if not roots and (home / CONFIG_NAME).is_file():
        roots = sources(load_settings(home).picture_roots, home)
    with progress_line() as show:
        show(f"writing {to}", 0, None)
        paths = export_to(output, to, lambda out: formats.export(dataset, to, out, roots, chosen))
    result, lines = {"files": paths}, paths
    if to == "trainer":
        advice = training_advice(version_folder, output)
        result, lines = result | {"advice": advice}, [*paths, "", *advice]
    if as_json:
        say_json(result)
    else:
        say(*lines)


def _prepare(output: Path, *suffixes: str) -> None:
    if output.suffix.lower() not in suffixes:
        raise UsageError(f"-o is {output}; its name must end in {' or '.join(suffixes)}")
    output.parent.mkdir(parents=True, exist_ok=True)
