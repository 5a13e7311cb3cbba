"""`capflow build` and `capflow status`."""

import os
from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

from capflow.cli import options
from capflow.cli.build_run import run_under_dagster
from capflow.cli.summary import print_summary
from capflow.cli.terminal import say, say_json
from capflow.config.addresses import require_local
from capflow.config.file import CONFIG_NAME, load_settings, settings_with
from capflow.config.settings import Settings
from capflow.config.values import parse_bytes
from capflow.errors import UsageError
from capflow.pipeline.locks import locked
from capflow.pipeline.runner import RunOptions, StageRun
from capflow.pipeline.workspace import Workspace
from capflow.records.file_names import DOWNLOADS, REPORT
from capflow.sources.downloads.store import DownloadStore
from capflow.versions.folder import LATEST
from capflow.versions.past import published_versions


def build(
    captions: Annotated[
        list[str] | None, Argument(metavar="[SPLIT=]CAPTIONS... | DIR", help="Caption files, or a dataset's folder.")
    ] = None,
    output: Annotated[Path | None, Option("--output", "-o", metavar="DIR", help="The dataset's folder.")] = None,
    images: options.Images = None,
    annotations: Annotated[
        list[str] | None, Option(metavar="[SPLIT=]FILE", help="A COCO instance or keypoint file. Repeatable.")
    ] = None,
    download: options.Download = None,
    allow_hosts: options.AllowHosts = None,
    download_connections: Annotated[int | None, Option(metavar="N", help="To one host. [default: 16]")] = None,
    download_timeout: Annotated[int | None, Option(metavar="SECONDS", help="For one request. [default: 30]")] = None,
    download_max_mb: Annotated[int | None, Option(metavar="N", help="The largest picture. [default: 50]")] = None,
    retry_downloads: Annotated[bool, Option("--retry-downloads", help="Ask again for every failed address.")] = False,
    image_column: options.ImageColumn = None,
    caption_columns: options.CaptionColumns = None,
    id_column: options.IdColumn = None,
    sidecar: options.Sidecar = None,
    encoding: options.Encoding = None,
    tokenizer: options.Tokenizer = None,
    skip_bad: Annotated[bool | None, Option(help="Leave faulty records out, and list them.")] = None,
    where: options.Where = None,
    exclude: options.Exclude = None,
    corrections: options.Corrections = None,
    duplicates: options.Duplicates = None,
    decontaminate: options.Decontaminate = None,
    rule: Annotated[
        list[str] | None, Option(metavar="FILE.py:FUNCTION", help="Your own step on a table of captions. Repeatable.")
    ] = None,
    vocab: Annotated[
        str | None,
        Option(
            metavar="bpe:N|word:N|hf:NAME",
            help="N merges, words seen over N times, or a Hugging Face tokeniser. [default: bpe:10000]",
        ),
    ] = None,
    learn_from: Annotated[
        str | None, Option(metavar="train|all", help="Which captions teach. [default: train]")
    ] = None,
    vocab_from: Annotated[str | None, Option(metavar="PATH", help="Use a dataset's or info JSON's vocabulary.")] = None,
    extend_vocab: Annotated[bool | None, Option(help="Append new tokens; no id changes.")] = None,
    max_length: Annotated[
        str | None, Option(metavar="N|auto", help="Tokens in a label row; auto cuts at most 1%. [default: 16]")
    ] = None,
    split: options.Split = None,
    split_method: Annotated[str | None, Option(metavar="shuffled|linear", help="[default: shuffled]")] = None,
    seed: Annotated[int | None, Option(metavar="N", help="For the shuffle. [default: 0]")] = None,
    split_lists: options.SplitLists = None,
    group_by: options.GroupBy = None,
    stratify_by: options.StratifyBy = None,
    restval: Annotated[str | None, Option(metavar="SPLIT", help="Where restval belongs. [default: train]")] = None,
    leaks: Annotated[
        str | None, Option(metavar="warn|block|drop", help="For a picture in two splits. [default: warn]")
    ] = None,
    image_size: Annotated[int | None, Option(metavar="N", help="0 checks and stores none. [default: 256]")] = None,
    image_fit: Annotated[str | None, Option(metavar="squeeze|crop", help="[default: squeeze]")] = None,
    embed: options.Embed = None,
    features: Annotated[
        str | None, Option(metavar="MODEL", help="Store this backbone's features: a Hugging Face name, or a folder.")
    ] = None,
    name: Annotated[str | None, Option("--name", metavar="NAME", help="In Dagster. [default: the folder's]")] = None,
    schedule: Annotated[str | None, Option(metavar="CRON", help="When Dagster's daemon builds again.")] = None,
    watch: Annotated[bool | None, Option(help="Have the daemon build whenever an input changes.")] = None,
    workers: options.Workers = None,
    memory: options.Memory = None,
    dask: Annotated[str | None, Option(metavar="ADDRESS", help="Work on this Dask cluster, for this run.")] = None,
    fresh: Annotated[bool, Option("--fresh", help="Start splits and token ids anew.")] = False,
    as_json: options.Json = False,
) -> None:
    """Build a dataset, or bring one up to date.

    Settings given here are saved to DIR/capflow.toml; the value `none` restores a default.
    """
    flags = {key: value for key, value in locals().items() if key not in ("workers", "memory", "dask")}
    folder, flags["captions"] = _folder_and_sources(captions or [], output)
    changes = options.changed_settings(flags, folder)
    saved = load_settings(folder) if (folder / CONFIG_NAME).exists() else None
    if saved is None:
        _require_room(folder)
    changes = options.with_own_pictures(changes, folder, saved)
    settings = settings_with(folder, changes)
    if memory:
        parse_bytes(memory)
    if retry_downloads:
        _forget_failed_downloads(folder, settings)
    results: dict[str, StageRun] = {}
    if fresh or settings != saved or not Workspace(folder, settings).is_current():
        run_options = RunOptions(workers, dask, os.urandom(8).hex() if fresh else None, memory)
        results = run_under_dagster(folder, changes, run_options, as_json=as_json)
    if not print_summary(folder, results, as_json=as_json):
        raise typer.Exit(1)


def status(folder: options.Folder = Path(), as_json: options.Json = False) -> None:
    """Say which stages are stale, and why."""
    workspace = Workspace(folder)
    stale, manifest = workspace.stale(), workspace.manifest
    if as_json:
        stages = [{"name": name, "stale": name in stale, "reasons": stale.get(name, [])} for name in workspace.stages]
        say_json({"version": manifest and manifest.version, "up_to_date": not stale, "stages": stages})
        return
    published = f"v{manifest.version}, published {manifest.created}" if manifest else "no version yet"
    say(f"{workspace.settings.name}: {published}")
    if stale:
        width = max(map(len, workspace.stages))
        for name in workspace.stages:
            say(f"  {name:{width}}  " + (f"stale: {'; '.join(stale[name])}" if name in stale else "current"))
    say("Run `capflow build` on this folder to bring it up to date." if stale else "Everything is up to date.")


def _folder_and_sources(arguments: list[str], output: Path | None) -> tuple[Path, list[str]]:
    if output is not None and arguments:
        return output, arguments
    folder = output or Path(arguments[0] if arguments else "")
    if len(arguments) <= 1 and (folder / CONFIG_NAME).is_file():
        return folder, []
    if len(arguments) == 1 and folder.name == CONFIG_NAME and folder.is_file():
        return folder.parent, []
    if arguments:
        require_local(arguments[0], "to build from it, name a folder for the dataset with -o DIR")
    raise UsageError(
        f"{folder} is not a dataset's folder, as there is no {CONFIG_NAME} in it; "
        "to make one, give the captions and a folder: capflow build CAPTIONS -o DIR"
    )


def _forget_failed_downloads(folder: Path, settings: Settings) -> None:
    if not settings.download:
        raise UsageError("--retry-downloads is for a dataset that is built with --download; leave it out")
    if (folder / DOWNLOADS).is_dir():
        with locked(folder), DownloadStore(folder / DOWNLOADS) as store:
            store.forget_failures()


def _require_room(folder: Path) -> None:
    if any(path.is_symlink() and not path.exists() for path in (folder, *folder.parents)):
        raise UsageError(f"{folder} goes through a link that leads nowhere, or in a loop; mend the link")
    if folder.exists() and not folder.is_dir():
        raise UsageError(f"{folder} is a file; -o takes a folder")
    taken = [name for name in (LATEST, REPORT) if (folder / name).exists()]
    if taken and not published_versions(folder):
        raise UsageError(f"{folder} has its own {taken[0]}, which a build would replace; choose another folder")
