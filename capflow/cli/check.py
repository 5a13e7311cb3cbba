"""`capflow check` and `capflow check-map`."""

import tempfile
from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

from capflow.cli import options
from capflow.cli.terminal import counted, progress_line, say, say_json
from capflow.config.file import CONFIG_NAME, settings_with
from capflow.config.settings import parse_settings
from capflow.findings import Finding, errors_in, format_findings, group_by_code, total


def check(
    captions: Annotated[list[str], Argument(metavar="[SPLIT=]CAPTIONS... | DIR", help="Caption files, or a dataset.")],
    images: options.Images = None,
    download: options.Download = None,
    allow_hosts: options.AllowHosts = None,
    image_column: options.ImageColumn = None,
    caption_columns: options.CaptionColumns = None,
    id_column: options.IdColumn = None,
    sidecar: options.Sidecar = None,
    encoding: options.Encoding = None,
    tokenizer: options.Tokenizer = None,
    where: options.Where = None,
    exclude: options.Exclude = None,
    corrections: options.Corrections = None,
    duplicates: options.Duplicates = None,
    decontaminate: options.Decontaminate = None,
    split: options.Split = None,
    split_lists: options.SplitLists = None,
    group_by: options.GroupBy = None,
    stratify_by: options.StratifyBy = None,
    embed: options.Embed = None,
    workers: options.Workers = None,
    memory: options.Memory = None,
    as_json: options.Json = False,
) -> None:
    """List every fault in captions and pictures. Keeps nothing."""
    flags = dict(locals())
    from capflow.pipeline.trial import run_trial, without_model

    is_dataset = len(captions) == 1 and (Path(captions[0]) / CONFIG_NAME).is_file()
    with tempfile.TemporaryDirectory(prefix="capflow-check-") as work:
        if is_dataset:
            folder = Path(captions[0]).resolve()
            settings = settings_with(folder, options.changed_settings(flags | {"captions": None}, folder))
        else:
            folder = Path()
            changes = options.with_own_pictures(options.changed_settings(flags, folder), folder, work=Path(work))
            settings = parse_settings({key: value for key, value in changes.items() if value is not None})
        if not embed:
            settings = without_model(settings)
        with progress_line() as show:
            found = run_trial(folder, settings, carries_over=is_dataset, progress=show, work=Path(work))
    counts = f"{counted(found.images, 'image')}, {counted(found.captions, 'caption')}"
    _conclude(found._asdict() if as_json else None, counts, found.findings, shown=5)


def check_map(
    path: Annotated[Path, Argument(metavar="MAP", help="Lines of a picture's path and its class id.")],
    classes: Annotated[int | None, Option(min=1, metavar="N", help="Class ids must be below N.")] = None,
    root: Annotated[
        Path | None, Option(metavar="FOLDER", help="Where paths start. [default: the map's folder]")
    ] = None,
    images: Annotated[bool, Option(help="Decode every picture.")] = True,
    encoding: options.Encoding = None,
    workers: options.Workers = None,
    as_json: options.Json = False,
) -> None:
    """List every bad line of a CNTK or Caffe map file."""
    from capflow.images import maps

    with progress_line() as show:
        show("checking the map file", 0, None)
        report = maps.check_map(path, classes=classes, root=root, images=images, encoding=encoding, workers=workers)
    sizes = dict(sorted(report.class_counts.items()))
    counts = f"{counted(report.samples, 'sample')} in {counted(len(sizes), 'class')}"
    if len(sizes) > 12:
        counts += f" of {min(sizes.values()):,} to {max(sizes.values()):,} each"
    elif sizes:
        counts += f" ({', '.join(f'{label}: {size:,}' for label, size in sizes.items())})"
    content = {"images": report.samples, "captions": 0, "class_counts": sizes, "findings": report.findings}
    _conclude(content if as_json else None, counts, report.findings, shown=None)


def _conclude(content: object | None, counts: str, findings: list[Finding], shown: int | None) -> None:
    errors = total(errors_in(findings))
    if content:
        say_json(content)
    elif findings:
        print(format_findings(findings, shown), end="\n\n")
        say(*(f"{total(group):8,}  {group[0].severity} {group[0].code}" for group in group_by_code(findings)))
        say(f"{counts}: {counted(errors, 'error')}, {counted(total(findings) - errors, 'warning')}")
    else:
        say(f"{counts}: no faults")
    if errors:
        raise typer.Exit(1)
