"""Running the jobs on a Dask cluster whose workers see the same files as this machine."""

import time
from collections.abc import Callable, Iterable
from itertools import islice
from pathlib import Path
from typing import Any

from capflow.errors import UsageError
from capflow.images.index import DECODER_VERSION
from capflow.images.jobs import Job, Outcome, run_job

CONNECT_SECONDS = 10
SECONDS_WITHOUT_WORKERS = 120
_MOST_SUBMITTED = 1024


def run_on_cluster(jobs: Iterable[Job], address: str, finished: Callable[[Outcome], None], shared: list[str]) -> None:
    """Dask runs the jobs of a lost worker again elsewhere. Every worker must see the paths in `shared`."""
    try:
        import distributed
    except ImportError:
        raise UsageError("--dask needs the dask extra: pip install 'capflow[dask]'") from None
    try:
        client = distributed.Client(address, timeout=CONNECT_SECONDS, set_as_default=False)
    except (OSError, ValueError) as fault:
        raise UsageError(f"no Dask scheduler answers at {address} ({fault}); start one, or leave out --dask") from None
    waiting = iter(jobs)
    running: set[Any] = set()
    with client:
        while True:
            for job in islice(waiting, _MOST_SUBMITTED - len(running)):
                running.add(client.submit(_run, _Sealed(job), shared, pure=False))
            if not running:
                return
            try:
                done, running = _first_done(client, running, address)
                outcomes = [future.result() for future in done]
            except (distributed.KilledWorker, distributed.CancelledError) as fault:
                raise UsageError(
                    f"the Dask cluster at {address} gave up ({fault}); see its logs, and build again"
                ) from None
            for outcome in outcomes:
                finished(outcome)


class _Sealed:
    """Hides a job from Dask, which would search its tuples and lists for tasks."""

    def __init__(self, job: Job) -> None:
        self.job = job


def _first_done(client: Any, running: set[Any], address: str) -> tuple[set[Any], set[Any]]:
    from distributed import wait

    staffed = time.monotonic()
    while time.monotonic() - staffed < SECONDS_WITHOUT_WORKERS:
        try:
            done, running = wait(running, timeout=1, return_when="FIRST_COMPLETED")
        except TimeoutError:
            if client.nthreads():
                staffed = time.monotonic()
        else:
            return done, running
    raise UsageError(f"the Dask scheduler at {address} has no workers; start some, and build again")


def _run(sealed: _Sealed, shared: list[str]) -> Outcome:
    """Without these checks, a worker that lacks a mount would report good pictures as missing."""
    if sealed.job.recipe.decoder != DECODER_VERSION:
        raise UsageError("a Dask worker has another version of capflow; install the same one everywhere")
    for path in shared:
        if not Path(path).exists():
            raise UsageError(f"a Dask worker cannot see {path}; mount it at the same path on every worker")
    return run_job(sealed.job)
