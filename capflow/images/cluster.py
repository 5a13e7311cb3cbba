"""Running the jobs on a Dask cluster whose workers see the same files as this machine."""

import time
from collections.abc import Callable, Iterable
from concurrent.futures import CancelledError
from itertools import islice
from pathlib import Path
from queue import Empty, SimpleQueue
from typing import Any

from capflow.errors import UsageError
from capflow.images.decode_tasks import Job, Outcome, run_job
from capflow.images.index import DECODER_VERSION

CONNECT_SECONDS = 10
SECONDS_WITHOUT_WORKERS = 120
_MOST_SUBMITTED = 1024


def run_on_cluster(jobs: Iterable[Job], address: str, finished: Callable[[Outcome], None], shared: list[str]) -> None:
    """Dask runs the jobs of a lost worker again elsewhere. Every worker must see the paths in `shared`."""
    try:
        import distributed
    except ImportError:
        raise UsageError("--dask needs Dask: pip install distributed") from None
    try:
        client = distributed.Client(address, timeout=CONNECT_SECONDS, set_as_default=False)
    except (OSError, ValueError) as fault:
        raise UsageError(f"no Dask scheduler answers at {address} ({fault}); start one, or leave out --dask") from None
    waiting = iter(jobs)
    running: set[Any] = set()
    done: SimpleQueue[Any] = SimpleQueue()
    with client:
        try:
            while True:
                for job in islice(waiting, _MOST_SUBMITTED - len(running)):
                    future = client.submit(_run, _Sealed(job), shared, pure=False)
                    future.add_done_callback(done.put)
                    running.add(future)
                if not running:
                    return
                running.remove(future := _next_done(client, done, address))
                finished(future.result())
        except Exception as fault:
            if client.status == "running" and not isinstance(fault, distributed.KilledWorker | CancelledError):
                raise
            message = f"the Dask cluster at {address} gave up ({type(fault).__name__}); see its logs, and build again"
            raise UsageError(message) from fault


class _Sealed:
    """Hides a job from Dask, which would search its tuples and lists for tasks."""

    def __init__(self, job: Job) -> None:
        self.job = job


def _next_done(client: Any, done: SimpleQueue[Any], address: str) -> Any:
    staffed = time.monotonic()
    while time.monotonic() - staffed < SECONDS_WITHOUT_WORKERS:
        try:
            return done.get(timeout=1)
        except Empty:
            if client.nthreads():
                staffed = time.monotonic()
    raise UsageError(f"the Dask scheduler at {address} has no workers; start some, and build again")


def _run(sealed: _Sealed, shared: list[str]) -> Outcome:
    """Without these checks, a worker that lacks a mount would report good pictures as missing."""
    if sealed.job.recipe.decoder != DECODER_VERSION:
        raise UsageError("a Dask worker has another version of capflow; install the same one everywhere")
    for path in shared:
        if not Path(path).exists():
            raise UsageError(f"a Dask worker cannot see {path}; mount it at the same path on every worker")
    return run_job(sealed.job)
