"""`capflow diff`, `verify`, `rollback` and `clean`."""

from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

from capflow.cli import options
from capflow.cli.terminal import counted, say, say_json
from capflow.errors import UsageError
from capflow.findings import format_findings
from capflow.records.file_names import WORK_FOLDER
from capflow.versions.folder import LATEST, find_version, intended_latest, version_before


def diff(
    folder: options.Folder,
    old: Annotated[str | None, Argument(help="A version, such as 2 or v2. [default: the one before NEW]")] = None,
    new: Annotated[str, Argument(help="A version.")] = LATEST,
    as_json: options.Json = False,
) -> None:
    """Say what changed between two versions."""
    from capflow.versions.diff import LISTED_FOR_PEOPLE, LISTED_IN_JSON, compare_versions

    after = _version(folder, new)
    before = _version(folder, old) if old else version_before(after)
    changes = compare_versions(before or after, after, most_listed=LISTED_IN_JSON if as_json else LISTED_FOR_PEOPLE)
    if as_json:
        say_json(changes)
    elif before:
        say(f"v{changes.old} -> v{changes.new}", *changes.lines())
    else:
        say(f"v{changes.new} is the only version, so there is nothing to compare it with")


def verify(
    folder: options.Folder,
    version: Annotated[str, Argument(help="A version, such as 2 or v2.")] = LATEST,
    as_json: options.Json = False,
) -> None:
    """Check a version's files against their digests."""
    from capflow.versions.verifier import verify_version

    found = intended_latest(folder) if version == LATEST else _version(folder, version)
    findings = verify_version(found)
    if as_json:
        say_json({"folder": str(found), "findings": findings})
    else:
        print(format_findings(findings, shown=None) or f"{found.name} is whole")
    if findings:
        raise typer.Exit(1)


def rollback(
    folder: options.Folder,
    version: Annotated[str, Argument(help="A version, such as 2 or v2.")],
    as_json: options.Json = False,
) -> None:
    """Publish an earlier version's data again, as the next version."""
    from capflow.pipeline.rollback import roll_back_dataset

    done = roll_back_dataset(folder, _version(folder, version))
    if as_json:
        say_json(done)
        return
    if done.findings:
        print(format_findings(done.findings), end="\n\n")
    news = f"v{done.version} published, with the data of v{done.data_of}"
    say(news if done.is_new else f"v{done.version} is the latest version, and has that data already", *done.notes)


def clean(
    folder: options.Folder,
    keep: Annotated[int, Option(min=1, metavar="N", help="How many of the newest versions stay.")],
    as_json: options.Json = False,
) -> None:
    """Remove old versions and runs, and whatever no kept version uses."""
    from capflow.pipeline.cleaner import clean_dataset
    from capflow.pipeline.sweeper import sweep_excluded

    removed, freed = clean_dataset(folder, keep)
    if sweep := sweep_excluded(folder):
        freed += sweep.freed
    pruned: int | None = 0
    if (folder / WORK_FOLDER / "dagster").is_dir():
        from capflow.orchestration.run_history import prune_runs

        # Any run may show an excluded image's captions.
        freed += (pruned := prune_runs(folder, 0 if sweep else keep)) or 0
    holders = [version.name for version in sweep.holders] if sweep else []
    if as_json:
        say_json({"removed": removed, "freed_bytes": freed} | ({"excluded_still_in": holders} if sweep else {}))
    else:
        names = f" ({', '.join(f'v{number}' for number in removed)})" if removed else ""
        say(f"removed {counted(len(removed), 'version')}{names}; freed {freed / 1e6:,.1f} MB")
        if sweep:
            say(*(f"removed the export in {place}, which may have held excluded images" for place in sweep.exports))
        if holders:
            say(f"excluded images are still in {', '.join(holders)}; run `capflow build`, then clean with --keep 1")
        elif sweep and pruned is not None:
            say("nothing of the excluded images is left")
        if pruned is None:
            say("Dagster's runs stay, as `capflow ui` is serving them; stop it and clean again to remove the old ones.")


def _version(folder: Path, name: str) -> Path:
    if name.lower() == LATEST:
        return find_version(folder)
    if not (number := name.lower().removeprefix("v")).isdecimal():
        raise UsageError(f"{name!r} is not a version; give a number, as in 2 or v2, or latest")
    return find_version(folder, int(number))
