"""Reading the caption files in another process, in the seconds that Dagster takes to start.

It only spares the `captions` stage the wait. It stores nothing, and without it the stage reads the files itself.
"""

import gc
import pickle
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, TYPE_CHECKING

from capflow.pipeline.workspace import Workspace

if TYPE_CHECKING:
    from capflow.sources.caption_reader import Reading

# Smaller files are read sooner than a second process has its libraries loaded.
_WORTHWHILE_BYTES = 10_000_000


class ReadAhead:
    def __init__(self, pipe: IO[bytes]) -> None:
        self._pipe = pipe

    def take(self, workspace: Workspace) -> "Reading | None":
        """The reading, if it succeeded and was of the very files and settings that `workspace` has."""
        try:
            basis, reading = pickle.load(self._pipe)
        except (EOFError, pickle.UnpicklingError):
            return None
        return reading if basis == (workspace.settings, workspace.built("raw_captions").inputs) else None


@contextmanager
def reading_ahead(workspace: Workspace) -> Iterator[ReadAhead | None]:
    raw, captions = workspace.stages["raw_captions"], workspace.stages["captions"]
    size = sum(path.stat().st_size for path in raw.inputs.values() if path.is_file())
    if size < _WORTHWHILE_BYTES or not (workspace.why_stale(raw) or workspace.why_stale(captions)):
        yield None
        return
    command = [sys.executable, "-P", "-m", __name__, str(workspace.folder)]
    # Whatever goes wrong there goes wrong again in the stage, which reports it.
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL, pipesize=1 << 20) as process:
        assert process.stdout
        try:
            yield ReadAhead(process.stdout)
        finally:
            process.kill()


def _read_and_send(workspace: Workspace) -> None:
    from capflow.pipeline.sources import read_sources

    raw = workspace.stages["raw_captions"]
    digests = workspace.input_digests(raw)
    reading = read_sources(workspace.folder, workspace.settings)
    if workspace.input_digests(raw) == digests:
        pickle.dump(((workspace.settings, digests), reading), sys.stdout.buffer, pickle.HIGHEST_PROTOCOL)


if __name__ == "__main__":
    gc.disable()
    _read_and_send(Workspace(Path(sys.argv[1])))
