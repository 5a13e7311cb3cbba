"""Dask's real scheduler and workers, on loopback."""

import json
import subprocess
import sys
from contextlib import ExitStack

from capflow_tests.scenes import wait_for

_ON_LOOPBACK = ["--host", "127.0.0.1", "--no-dashboard", "--dashboard-address", "127.0.0.1:0"]


class Cluster(ExitStack):
    """Starts with a scheduler and no workers. Its processes work in `folder`, and end with the `with` block."""

    def __init__(self, folder):
        super().__init__()
        self._folder, file = folder, folder / "scheduler.json"
        self.scheduler = self._start("scheduler", "--port", "0", "--scheduler-file", file)
        wait_for(lambda: self.scheduler.poll() is not None or (file.exists() and file.read_text().endswith("}")))
        self.address = json.loads(file.read_text())["address"]

    def add_worker(self, *options):
        return self._start("worker", self.address, "--nthreads", "1", *options)

    def _start(self, program, *arguments):
        command = [sys.executable, "-m", f"distributed.cli.dask_{program}", *_ON_LOOPBACK, *arguments]
        process = self.enter_context(subprocess.Popen(command, cwd=self._folder, stderr=subprocess.DEVNULL))
        # A nanny must have the time to end its workers.
        self.callback(process.kill if "--no-nanny" in arguments else process.terminate)
        return process
