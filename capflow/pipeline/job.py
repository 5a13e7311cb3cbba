"""What a stage's function is given, and what it gives back."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING

from capflow.config.settings import Settings, sources
from capflow.config.values import Source
from capflow.findings import Finding
from capflow.pipeline.plan import Stage
from capflow.pipeline.read_ahead import ReadAhead
from capflow.pipeline.stamps import Fact
from capflow.pipeline.workspace import Workspace

if TYPE_CHECKING:
    from PIL import Image

    from capflow.vocab.vocabulary import Vocabulary


@dataclass(frozen=True)
class RunOptions:
    """What holds for one run and is never saved. `fresh` is a name for the run, as `Workspace` takes it.

    `learned` keeps a new vocabulary by its fingerprint, since it remembers how it cut each word.
    """

    workers: int | None = None
    dask: str | None = None
    fresh: str | None = None
    read_ahead: ReadAhead | None = None
    learned: "dict[str, Vocabulary]" = field(default_factory=dict)


@dataclass(frozen=True)
class Job:
    """`out` and `scratch` are empty folders; what is written in `out` is kept."""

    workspace: Workspace
    stage: Stage
    input_digests: dict[str, str]
    out: Path
    scratch: Path
    run: RunOptions
    progress: Callable[[int, int], None]

    @property
    def workers(self) -> int | None:
        return self.run.workers or self.settings.workers

    @property
    def settings(self) -> Settings:
        return self.workspace.settings

    def output_of(self, stage: str) -> Path:
        return self.workspace.output(stage)

    def sources(self, texts: list[str]) -> list[Source]:
        return sources(texts, self.workspace.folder)


@dataclass
class Outcome:
    """`facts` become the asset's metadata, and `notes` lines of the summary.

    `dropped` are the findings that name a record left out. `watched` are files, absolute or in the
    dataset's folder, whose change makes the stage stale. `digests` spares hashing a file twice.
    """

    facts: dict[str, Fact] = field(default_factory=dict)
    findings: list[Finding] = field(default_factory=list)
    dropped: list[Finding] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    watched: Sequence[str] | None = None
    digests: dict[str, str] = field(default_factory=dict)
    preview: "Image.Image | None" = None
