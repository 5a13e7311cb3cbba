"""Printing results, and showing progress on a terminal."""

import json
import os
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

import msgspec

from capflow.errors import DataError
from capflow.findings import Finding, format_findings, printable

ShowProgress = Callable[[str, int, int | None], None]


def say(*lines: str) -> None:
    for line in lines:
        print(printable(line))


def say_json(value: object) -> None:
    # The standard library escapes all that is not ASCII, so the output is safe in any terminal and encoding.
    print(json.dumps(msgspec.to_builtins(value), indent=2))


def findings_text(findings: Iterable[Finding], shown: int | None = 5) -> str:
    """A file below the current folder is named from there, as the user would type it."""
    here = f"{Path.cwd()}{os.sep}"
    shortened = (msgspec.structs.replace(each, file=each.file and each.file.removeprefix(here)) for each in findings)
    return format_findings(shortened, shown)


def fault_text(fault: BaseException) -> str:
    return findings_text(fault.findings) if isinstance(fault, DataError) and fault.findings else str(fault)


@contextmanager
def progress_line() -> Iterator[ShowProgress]:
    """Yield a function of what is being done, how much of it is done, and the total if that is known."""
    if not sys.stderr.isatty():
        yield lambda doing, done, total: None
        return
    from rich.console import Console
    from rich.progress import BarColumn, Progress, SpinnerColumn, TaskProgressColumn, TextColumn, TimeRemainingColumn

    columns = (
        SpinnerColumn(),
        TextColumn("{task.description}"),
        BarColumn(),
        TaskProgressColumn(),
        TimeRemainingColumn(),
    )
    with Progress(*columns, console=Console(stderr=True), transient=True, redirect_stdout=False) as bar:

        def show(doing: str, done: int, total: int | None) -> None:
            if not bar.tasks or bar.tasks[0].description != doing:
                for task in bar.task_ids:
                    bar.remove_task(task)
                bar.add_task(doing, total=total)
            bar.update(bar.task_ids[0], completed=done, total=total)

        yield show
